"""Keys and values: of full attention, of a sliding window, and of cross-attention."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.caches import Layer
from fastpatch.generation.state.adapter import Cursor
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.attention.cache_write import cache_write

_Layout = TypeVar("_Layout", bound="KeysLayout")


@dataclass(frozen=True)
class KeysLayout:
    shapes: tuple[tuple[int, ...], ...]  # of keys and of values: [batch, heads, capacity, size]
    dtypes: tuple[torch.dtype, ...]
    window: int | None = None
    is_window_full: bool = False  # a graph is verified anew then, as only then does it show that the mask applies it
    is_cross: bool = False
    beams: int = 1  # so many neighbouring rows of the batch share one row of keys

    @classmethod
    def of(cls: type[_Layout], layer: Layer, capacity: int, length: int, *, is_cross: bool, beams: int = 1) -> _Layout:
        keys, values, window = layer.keys.shape, layer.values.shape, caches.window_of(layer)
        if len(keys) != 4 or len(values) != 4 or keys[2] != values[2]:
            raise NotReplayable("its cache holds keys of an unknown shape")
        shapes = (keys[0] // beams, keys[1], capacity, keys[3]), (values[0] // beams, values[1], capacity, values[3])
        dtypes = layer.keys.dtype, layer.values.dtype
        return cls(shapes, dtypes, window, length >= (window or math.inf), is_cross, beams)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.dtypes, strict=True))

    def build(self, layers: int, device: torch.device) -> "FullKeys":
        return (CrossKeys if self.is_cross else SlidingKeys if self.window else FullKeys)(self, layers, device)


class FullKeys:
    """`keys` and `values` are [layers, batch, heads, capacity, size], with each token in the slot of its position."""

    can_roll_back = True

    def __init__(self, layout: KeysLayout, layers: int, device: torch.device) -> None:
        self.layout = layout
        pair = list(zip(layout.shapes, layout.dtypes, strict=True))
        if len(set(pair)) == 1:  # one launch then serves both
            self._blocks = [torch.empty(2 * layers, *pair[0][0], dtype=pair[0][1], device=device)]
            self.keys, self.values = self._blocks[0].chunk(2)
        else:
            self._blocks = [torch.empty(layers, *shape, dtype=dtype, device=device) for shape, dtype in pair]
            self.keys, self.values = self._blocks

    def held(self, length: int) -> slice:
        """The slots that a stock layer holds."""
        return slice(0, length)

    def slot_of(self, position: Tensor) -> Tensor:
        return position

    def _views(self, length: int) -> list[Tensor]:
        """Each layer's keys, then each layer's values."""
        return [view for block in self._blocks for view in block[..., self.held(length), :].unbind()]

    def load(self, layers: Sequence[Layer], length: int) -> None:
        for block in self._blocks:
            block.zero_()  # a mask hides any finite value, but not NaN
        sources, beams = [x.keys for x in layers] + [x.values for x in layers], self.layout.beams
        torch._foreach_copy_(self._views(length), sources if beams == 1 else [x[::beams] for x in sources])

    def export(self, layers: Sequence[Layer], length: int, *, copies: bool) -> None:
        views = self._views(length)
        for layer, *pair in zip(layers, views, views[len(layers) :], strict=False):
            keys, values = map(self._copy, pair) if copies else pair
            caches.set_keys(layer, keys, values, length)

    def _copy(self, x: Tensor) -> Tensor:
        """With a row for each beam, as stock has."""
        if self.layout.beams == 1:
            return x.clone(memory_format=torch.contiguous_format)
        return x.repeat_interleave(self.layout.beams, 0)

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        slot = self.slot_of(cursor.start)
        for layer, keys, values in zip(layers, self.keys, self.values, strict=True):
            bind_layer(layer, keys, values, slot, cursor)

    def collect(self, layers: Sequence[Layer]) -> None:
        require_keys_kept(layers, self.keys)

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        for block in self._blocks if start < length else ():
            recent = block[..., start:length, :]
            recent.copy_(recent.index_select(1, rows))

    def poison(self, length: int, value: float) -> None:
        held = self.held(length)
        for spare in slice(0, held.start), slice(held.stop, None):
            self.keys[..., spare, :] = min(value, 1.0)  # scores must stay finite in fp16
            self.values[..., spare, :] = value

    def has_missed_step(self, before: Sequence[Layer], after: Sequence[Layer], length: int, poison: float) -> bool:
        slot = self.values[..., self.held(length).stop, :]
        return slot.numel() > 0 and bool((slot > poison / 2).all(-1).any())


class SlidingKeys(FullKeys):
    """For a short text, with a slot for each token. The model's mask hides those that have left the window."""

    def held(self, length: int) -> slice:
        assert self.layout.window
        return slice(max(length - self.layout.window + 1, 0), length)


class CrossKeys(FullKeys):
    """Of an encoder's output, or of an image. Steps only read them, and all beams of an input share them."""

    _count = 0

    def held(self, length: int) -> slice:
        return slice(0, self._count)

    def load(self, layers: Sequence[Layer], length: int) -> None:
        self._count = layers[0].keys.shape[2]
        super().load(layers, length)

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        for layer, keys, values in zip(layers, self.keys, self.values, strict=True):
            layer.keys, layer.values = keys, values
            caches.make_static(layer, keys.shape[2], _refuse_to_write)

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        """Nothing moves."""

    def has_missed_step(self, before: Sequence[Layer], after: Sequence[Layer], length: int, poison: float) -> bool:
        return False


def bind_layer(layer: Layer, keys: Tensor, values: Tensor, slot: Tensor, cursor: Cursor) -> None:
    """Has a copy of a stock layer hold these tensors, and write a step's tokens into them from `slot` on."""
    layer.keys, layer.values = keys, values
    caches.make_static(layer, cursor.start, functools.partial(_write, keys, values, slot, cursor.end))


def require_keys_kept(layers: Sequence[Layer], bound: Iterable[Tensor]) -> None:
    if any(layer.keys.data_ptr() != keys.data_ptr() for layer, keys in zip(layers, bound, strict=True)):
        raise NotReplayable("its steps replace the keys in its cache")


def _write(keys: Tensor, values: Tensor, slot: Tensor, end: Tensor, new_keys: Tensor, new_values: Tensor) -> Tensor:
    for cache, new in (keys, new_keys), (values, new_values):
        if new.dim() != 4 or (new.shape[:2], new.shape[3]) != (cache.shape[:2], cache.shape[3]):
            raise NotReplayable("a step's keys differ in shape from those in its cache")
        if torch.promote_types(new.dtype, cache.dtype) is not cache.dtype:
            raise NotReplayable("a step widens the dtype of its cache")
    cache_write(keys, values, new_keys.to(keys.dtype), new_values.to(values.dtype), slot)
    return end


def _refuse_to_write(keys: Tensor, values: Tensor) -> Tensor:
    raise NotReplayable("the layers of its cache grow at different rates")

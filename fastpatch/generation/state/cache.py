"""A whole cache at fixed addresses, and how a stock cache moves into it and back."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.caches import Cache, Layer
from fastpatch.generation.state.adapter import Adapter, Cursor, Layout
from fastpatch.generation.state.compressed import CompressedLayout
from fastpatch.generation.state.keys import KeysLayout
from fastpatch.generation.state.recurrent import RecurrentLayout
from fastpatch.generation.state.summaries import SummarizedKeys, SummarizedLayout
from fastpatch.generation.state.window import WindowKeys, WindowLayout, window_slots
from fastpatch.graphs.failures import NotNow, NotReplayable

SMALLEST_CAPACITY, LARGEST_GROWTH = 512, 8192
_SIZES = ("shape", "shapes", "reach")  # the fields of the adapters' layouts that hold them

Index = tuple[int, int]  # a part of the cache, and a layer of that part


def _capacity(needed: int) -> int:
    """A power of two, and then a multiple of LARGEST_GROWTH."""
    return max(min(1 << (needed - 1).bit_length(), -(-needed // LARGEST_GROWTH) * LARGEST_GROWTH), SMALLEST_CAPACITY)


def length_of(cache: Cache) -> int:
    """The tokens that its keys have seen. A cache without keys does not need to know."""
    return next((int(x.get_seq_length()) for x in caches.parts_of(cache)[0].layers if caches.holds_keys(x)), 0)


@dataclass(frozen=True)
class CacheLayout:
    """Equal for the caches that one StaticCache can take."""

    groups: tuple[tuple[Layout, tuple[Index, ...]], ...]
    kinds: tuple[tuple[type, ...], ...]  # of each part's layers
    capacity: int  # of the self-attention keys; 0 if there are none
    cross_capacity: int
    limit: float  # the most tokens that it may hold: a window that fills up calls for another graph
    widest: float  # the most tokens in one step

    @property
    def form(self) -> Hashable:
        """Equal for the layouts that differ only in their batch size and their capacities."""
        settings = [[x for name, x in vars(layout).items() if name not in _SIZES] for layout, _ in self.groups]
        return self.kinds, *(
            (type(layout), indices, *own) for (layout, indices), own in zip(self.groups, settings, strict=True)
        )

    @property
    def shares_cross_keys(self) -> bool:
        return any(isinstance(layout, KeysLayout) and layout.beams > 1 for layout, _ in self.groups)

    @property
    def nbytes(self) -> int:
        return sum(layout.nbytes * len(indices) for layout, indices in self.groups)


def layout_of(
    cache: Cache, *, new_tokens: int, position_limits: Sequence[int], pads_cross: bool, sparse_from: float, beams: int
) -> CacheLayout:
    """With room for `new_tokens`. Raises NotReplayable for a cache that no adapter takes.

    Keys get no room past one of the `position_limits`, which a model may not be able to mask. They get summaries
    from a capacity of `sparse_from`. `pads_cross` says that a mask can hide spare room after the encoder's keys.
    Those are held once for so many `beams`.
    """
    if oddity := caches.oddity(cache):
        raise NotReplayable(f"its cache {oddity}")
    parts, length = caches.parts_of(cache), length_of(cache)
    needed = length + new_tokens
    capacity = min([_capacity(needed), *(x for x in position_limits if x >= needed)]) if length else 0
    groups: dict[Layout, list[Index]] = {}
    cross_capacity, limit, widest = 0, capacity or math.inf, math.inf
    for part, layers in enumerate(x.layers for x in parts):
        for number, layer in enumerate(layers):
            layouts: list[Layout] = [RecurrentLayout.of(layer, place) for place in caches.recurrent_places(layer)]
            layouts += (CompressedLayout.of(layer, x, capacity, length) for x in caches.compressed_places(layer))
            if layouts and caches.keeps_history(layer):
                raise NotReplayable("its recurrent state keeps a history")
            if caches.holds_keys(layer):
                held, window = layer.keys.shape[-2], caches.window_of(layer)
                if part or (held != length and not window):
                    size = _capacity(held + 1) if part and pads_cross else held
                    cross_capacity = size if part else cross_capacity
                    layouts.append(KeysLayout.of(layer, size, held, is_cross=True, beams=beams if part else 1))
                elif window:
                    if (layer.get_seq_length(), held) != (length, min(length, window - 1)):
                        raise NotReplayable("the layers of its cache differ in length")
                    limit = min(limit, window) if length < window else limit
                    if length < (slots := window_slots(window)):
                        layouts.append(KeysLayout.of(layer, capacity, length, is_cross=False))
                    else:
                        layouts.append(replace(WindowLayout.of(layer, slots, length, is_cross=False), reach=capacity))
                        widest = min(widest, (slots - window) // 2)
                else:
                    if capacity >= sparse_from and new_tokens > 1:
                        raise NotNow("a step of several tokens would leave sparse attention's summaries behind")
                    widest = 1 if capacity >= sparse_from else widest
                    kind = SummarizedLayout if capacity >= sparse_from else KeysLayout
                    layouts.append(kind.of(layer, capacity, length, is_cross=False))
            for layout in layouts:
                groups.setdefault(layout, []).append((part, number))
    if not groups:
        raise NotReplayable("its steps leave the cache empty")
    if new_tokens > widest:
        raise NotNow("a draft was longer than the room beside a window")
    return CacheLayout(
        groups=tuple((layout, tuple(indices)) for layout, indices in groups.items()),
        kinds=tuple(tuple(map(type, part.layers)) for part in parts),
        capacity=capacity,
        cross_capacity=cross_capacity,
        limit=limit,
        widest=widest,
    )


class StaticCache:
    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.layout, self.length, self.cross_length = layout, 0, 0
        self.position = torch.zeros((), dtype=torch.long, device=device)  # the length, where a graph can read it
        self.adapters = [(kind.build(len(indices), device), indices) for kind, indices in layout.groups]
        self._windows = [adapter for adapter, _ in self.adapters if isinstance(adapter, WindowKeys)]
        self.can_roll_back = all(adapter.can_roll_back for adapter, _ in self.adapters)

    def _with_layers(self, cache: Cache) -> Iterator[tuple[Adapter, list[Layer]]]:
        parts = caches.parts_of(cache)
        for adapter, indices in self.adapters:
            yield adapter, [parts[part].layers[number] for part, number in indices]

    def load(self, cache: Cache, mask: Tensor | None) -> None:
        """`mask` is [batch, at least the cache's length], or None if nothing is padding."""
        self.set_length(length_of(cache))
        self.cross_length = length_of(caches.parts_of(cache)[-1])
        for adapter, layers in self._with_layers(cache):
            adapter.load(layers, self.length)
            if isinstance(adapter, SummarizedKeys):
                is_real = adapter.keys.new_zeros(adapter.keys.shape[1], self.layout.capacity, dtype=torch.bool)
                is_real[:, : self.length] = True if mask is None else mask[:, : self.length]
                adapter.summarize(is_real)

    def export(self, cache: Cache, *, copies: bool) -> None:
        for adapter, layers in self._with_layers(cache):
            adapter.export(layers, self.length, copies=copies)

    def set_length(self, length: int) -> None:
        """To roll back, if `can_roll_back`."""
        self.length = length
        self.position.fill_(length)

    def make_room(self, width: int) -> None:
        """Before a step of so many tokens. It may move what `export` gave views of."""
        for window in self._windows:
            window.make_room(self.length, width)

    def reorder(self, rows: Tensor, start: int) -> None:
        for adapter, _ in self.adapters:
            adapter.reorder(rows, start, self.length)

    def poison(self, value: float) -> None:
        for adapter, _ in self.adapters:
            adapter.poison(self.length, value)

    def has_missed_step(self, before: Cache, after: Cache, poison: float) -> bool:
        pairs = zip(self._with_layers(before), self._with_layers(after), strict=True)
        return any(adapter.has_missed_step(old, new, self.length, poison) for (adapter, old), (_, new) in pairs)

    @contextlib.contextmanager
    def bound(self, like: Cache, cursor: Cursor) -> Iterator[Cache]:
        """The cache to give the model in a recorded step. `like` is a stock one of this layout, and is left alone."""
        cache = caches.static_copy(like)
        for adapter, layers in self._with_layers(cache):
            adapter.bind(layers, cursor)
        yield cache
        for adapter, layers in self._with_layers(cache):
            adapter.collect(layers)

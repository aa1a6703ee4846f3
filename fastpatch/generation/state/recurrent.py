"""State of a fixed size, which each step overwrites: a short convolution's last inputs, or a recurrence's matrix."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpatch.compat.caches import Layer, Place
from fastpatch.generation.state.adapter import Cursor
from fastpatch.graphs.failures import NotReplayable

_LEAST_CHANGE = 2**-5  # some roundings of bf16


@dataclass(frozen=True)
class RecurrentLayout:
    place: Place
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, layer: Layer, place: Place) -> "RecurrentLayout":
        return cls(place, tuple(place.get(layer).shape), place.get(layer).dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def build(self, layers: int, device: torch.device) -> "RecurrentState":
        return RecurrentState(self, layers, device)


class _Count(Tensor):
    """A layer's count of tokens in a recorded step. Adding to it is put off, so that all layers share one launch."""

    count: Tensor
    added: int

    @classmethod
    def of(cls, count: Tensor) -> "_Count":
        made = count.as_subclass(cls)
        made.count, made.added = count, 0
        return made

    def settled(self) -> Tensor:
        added, self.added = self.added, 0
        return self.count.add_(added) if added else self.count

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.add_ and not kwargs and tuple(map(type, args)) == (cls, int):
            args[0].added += args[1]
            return args[0]
        args, kwargs = tree_map_only(cls, cls.settled, (args, kwargs or {}))
        return func(*args, **kwargs)


class RecurrentState:
    can_roll_back = False

    def __init__(self, layout: RecurrentLayout, layers: int, device: torch.device) -> None:
        self._place, self._block = layout.place, torch.empty(layers, *layout.shape, dtype=layout.dtype, device=device)
        self._states = self._block.unbind()
        self._counts = [] if layout.shape else list(map(_Count.of, self._states))

    def load(self, layers: Sequence[Layer], length: int) -> None:
        torch._foreach_copy_(self._states, [self._place.get(layer) for layer in layers])

    def export(self, layers: Sequence[Layer], length: int, *, copies: bool) -> None:
        for layer, state in zip(layers, self._states, strict=True):
            self._place.set(layer, state.clone() if copies else state)

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        for count in self._counts:
            count.added = 0
        for layer, state in zip(layers, self._counts or self._states, strict=True):
            self._place.set(layer, state)

    def collect(self, layers: Sequence[Layer]) -> None:
        held = [self._place.get(layer) for layer in layers]
        if len({x.added for x in self._counts}) == 1 and all(map(operator.is_, held, self._counts)):
            self._block.add_(self._counts[0].added)
            return
        for new, state in zip(tree_map_only(_Count, _Count.settled, held), self._states, strict=True):
            if new is not state:
                if (new.shape, new.dtype) != (state.shape, state.dtype):
                    raise NotReplayable("a step changes the shape of its recurrent state")
                state.copy_(new)

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        if self._block.dim() > 1:  # and not a count of tokens
            self._block.copy_(self._block.index_select(1, rows))

    def poison(self, length: int, value: float) -> None:
        """It has no spare slots."""

    def has_missed_step(self, before: Sequence[Layer], after: Sequence[Layer], length: int, poison: float) -> bool:
        for state, *layers in zip(self._states, before, after, strict=True):
            old, new = (self._place.get(layer).to(state.device, torch.float32) for layer in layers)
            # A repeated token may change a state by no more than rounding.
            if torch.equal(state.float(), old) and (new - old).norm() > _LEAST_CHANGE * old.norm():
                return True
        return False

"""State of a fixed size, which each step overwrites: a short convolution's last inputs, or a recurrence's matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastpatch.compat.caches import Layer, Place
from fastpatch.generation.state.adapter import Cursor
from fastpatch.graphs.failures import NotReplayable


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


class RecurrentState:
    can_roll_back = False

    def __init__(self, layout: RecurrentLayout, layers: int, device: torch.device) -> None:
        self._place, self._block = layout.place, torch.empty(layers, *layout.shape, dtype=layout.dtype, device=device)
        self._states = self._block.unbind()

    def load(self, layers: Sequence[Layer], length: int) -> None:
        torch._foreach_copy_(self._states, [self._place.get(layer) for layer in layers])

    def export(self, layers: Sequence[Layer], length: int, *, copies: bool) -> None:
        for layer, state in zip(layers, self._states, strict=True):
            self._place.set(layer, state.clone() if copies else state)

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        self.export(layers, 0, copies=False)

    def collect(self, layers: Sequence[Layer]) -> None:
        for layer, state in zip(layers, self._states, strict=True):
            if (new := self._place.get(layer)) is not state:
                if (new.shape, new.dtype) != (state.shape, state.dtype):
                    raise NotReplayable("a step changes the shape of its recurrent state")
                state.copy_(new)

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        if self._block.dim() > 1:  # and not a count of tokens
            self._block.copy_(self._block.index_select(1, rows))

    def poison(self, length: int, value: float) -> None:
        """It has no spare slots."""

"""A layer's compressed history: one state for each group of a row's real tokens, as an indexer's keys are.

The model's own code finds each state's slot from the mask, and hides the slots that a row has not reached.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastpatch.compat import compression
from fastpatch.compat.caches import Layer, Place
from fastpatch.generation.state.adapter import Cursor
from fastpatch.graphs.failures import NotReplayable


@dataclass(frozen=True)
class CompressedLayout:
    place: Place
    shape: tuple[int, int, int]  # [batch, groups, size]
    dtype: torch.dtype
    reach: int  # the capacity, in tokens

    @classmethod
    def of(cls, layer: Layer, place: Place, capacity: int, length: int) -> "CompressedLayout":
        """The cache does not know the size of a group, so there is room for groups as small as its shape allows."""
        states = place.get(layer)
        if states.dim() != 3 or not length:
            raise NotReplayable("its cache holds compressed states of an unknown shape")
        least_group = 1 << max(length // max(states.shape[1], 1), 1).bit_length() - 1
        return cls(place, (len(states), math.ceil(capacity / least_group), states.shape[2]), states.dtype, capacity)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def build(self, layers: int, device: torch.device) -> "CompressedStates":
        return CompressedStates(self, layers, device)


class CompressedStates:
    can_roll_back = False  # A step may complete a group, and so change the tail that goes with it.

    def __init__(self, layout: CompressedLayout, layers: int, device: torch.device) -> None:
        self._layout, self._block = layout, torch.empty(layers, *layout.shape, dtype=layout.dtype, device=device)
        self._loaded = [0] * layers  # the groups that each layer came with
        self._group_sizes: dict[int, int] = {}  # of the layers whose steps have been recorded

    def load(self, layers: Sequence[Layer], length: int) -> None:
        given = [self._layout.place.get(layer) for layer in layers]
        self._loaded = [x.shape[1] for x in given]
        for states, source in zip(self._block.zero_(), given, strict=True):
            states[:, : source.shape[1]] = source

    def export(self, layers: Sequence[Layer], length: int, *, copies: bool) -> None:
        for number, (layer, states) in enumerate(zip(layers, self._block, strict=True)):
            held = states[:, : max(self._loaded[number], math.ceil(length / self._group_sizes.get(number, math.inf)))]
            self._layout.place.set(layer, held.clone(memory_format=torch.contiguous_format) if copies else held)

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        for layer, states in zip(layers, self._block, strict=True):
            self._layout.place.set(layer, states)
            compression.make_static(layer, self._layout.reach)

    def collect(self, layers: Sequence[Layer]) -> None:
        for number, (layer, states) in enumerate(zip(layers, self._block, strict=True)):
            if self._layout.place.get(layer).data_ptr() != states.data_ptr():
                raise NotReplayable("its steps replace the compressed states in its cache")
            if size := compression.group_size_of(layer, self._layout.place):
                self._group_sizes[number] = size

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        self._block.copy_(self._block.index_select(1, rows))

    def poison(self, length: int, value: float) -> None:
        """Which slots are spare differs from row to row, and stock has zeros in them too."""

    def has_missed_step(self, before: Sequence[Layer], after: Sequence[Layer], length: int, poison: float) -> bool:
        for states, *layers in zip(self._block, before, after, strict=True):
            old, new = (self._layout.place.get(layer).any(-1).sum() for layer in layers)
            if states.any(-1).sum() == old != new:
                return True
        return False

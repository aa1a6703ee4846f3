"""Keys with the means of their groups beside them, which sparse attention's steps keep up and choose blocks by."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastpatch.compat.caches import Layer
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.keys import FullKeys, KeysLayout
from fastpatch.ops.sparse.attention import KeptSummaries
from fastpatch.ops.sparse.block_selection import KEY_GROUP, summarize
from fastpatch.sparse.attention import SUMMARIES


@dataclass(frozen=True)
class SummarizedLayout(KeysLayout):
    def build(self, layers: int, device: torch.device) -> FullKeys:
        return SummarizedKeys(self, layers, device)


class SummarizedKeys(FullKeys):
    can_roll_back = True  # a step makes its group's mean anew, from the keys up to its own

    def __init__(self, layout: KeysLayout, layers: int, device: torch.device) -> None:
        super().__init__(layout, layers, device)
        *leading, capacity, size = self.keys.shape
        self.summaries = self.keys.new_zeros(*leading, -(-capacity // KEY_GROUP), size)

    def summarize(self, mask: Tensor) -> None:
        """After `load`. `mask` is [batch, capacity], and true for the real tokens so far."""
        for summaries, keys in zip(self.summaries, self.keys, strict=True):
            summaries.copy_(summarize(keys, mask))

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        super().bind(layers, cursor)
        for layer, summaries in zip(layers, self.summaries, strict=True):
            setattr(layer.keys, SUMMARIES, KeptSummaries(summaries, cursor.start.view(1)))

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        super().reorder(rows, start, length)
        recent = self.summaries[..., start // KEY_GROUP : length // KEY_GROUP + 1, :]
        recent.copy_(recent.index_select(1, rows))

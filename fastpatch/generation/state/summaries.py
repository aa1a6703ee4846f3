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
    can_roll_back = True  # the step that completes a group makes its mean anew

    def __init__(self, layout: KeysLayout, layers: int, device: torch.device) -> None:
        super().__init__(layout, layers, device)
        *leading, capacity, size = self.keys.shape
        self.summaries = self.keys.new_zeros(*leading, -(-capacity // KEY_GROUP), size)
        self._dense_until = self.keys.new_zeros(leading, dtype=torch.long)

    def summarize(self, mask: Tensor) -> None:
        """After `load`. `mask` is [batch, capacity], and true for the real tokens so far."""
        self._dense_until.zero_()
        for summaries, keys in zip(self.summaries, self.keys, strict=True):
            summaries.copy_(summarize(keys, mask))

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        super().bind(layers, cursor)
        for layer, summaries, dense_until in zip(layers, self.summaries, self._dense_until, strict=True):
            setattr(layer.keys, SUMMARIES, KeptSummaries(summaries, cursor.start.view(1), dense_until))

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        super().reorder(rows, start, length)
        recent = self.summaries[..., start // KEY_GROUP : length // KEY_GROUP + 1, :]
        for state in recent, self._dense_until:
            state.copy_(state.index_select(1, rows))

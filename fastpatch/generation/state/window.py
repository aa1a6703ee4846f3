"""Keys of a sliding window in a long text, with slots for the window and a little more."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.caches import Layer
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.keys import FullKeys, KeysLayout, SlidingKeys

FEWEST_SPARE_SLOTS = 256
_PARTS = 8  # in which a move copies the layers, to need less scratch memory


def window_slots(window: int) -> int:
    """The spare ones last long enough that a move costs next to nothing for each token."""
    return window + max(window // 8, FEWEST_SPARE_SLOTS)


@dataclass(frozen=True)
class WindowLayout(KeysLayout):
    reach: int = 0  # the length of the text's padding mask, which no slot may lie past

    def build(self, layers: int, device: torch.device) -> FullKeys:
        return WindowKeys(self, layers, device)


class WindowKeys(SlidingKeys):
    """Tokens lie in order, from position `offset`, which the model's mask reads too.

    When the slots run out, the window moves back to the first ones. That happens between steps, so a step's own tokens
    can always be rolled back.
    """

    def __init__(self, layout: WindowLayout, layers: int, device: torch.device) -> None:
        super().__init__(layout, layers, device)
        self._slots, self._reach = self.keys.shape[3], layout.reach
        self._offset, self._device_offset = 0, torch.zeros((), dtype=torch.long, device=device)

    def held(self, length: int) -> slice:
        positions = super().held(length)
        return slice(positions.start - self._offset, positions.stop - self._offset)

    def _start_at_window(self, length: int) -> None:
        # One spare slot comes first, so that a mask which ignores the offset fails its check against stock.
        self._offset = min(super().held(length).start - 1, self._reach - self._slots)
        self._device_offset.fill_(self._offset)

    def load(self, layers: Sequence[Layer], length: int) -> None:
        self._start_at_window(length)
        super().load(layers, length)

    def make_room(self, length: int, width: int) -> None:
        source = self.held(length)
        if source.stop + width > self._slots:
            self._start_at_window(length)
            for part in (part for block in self._blocks for part in block.chunk(_PARTS)):
                part[..., self.held(length), :] = part[..., source, :].clone()

    def slot_of(self, position: Tensor) -> Tensor:
        return position - self._device_offset

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        super().bind(layers, cursor)
        for layer in layers:
            caches.offset_slots(layer, self._device_offset, self._reach)

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        super().reorder(rows, max(start - self._offset, 0), length - self._offset)

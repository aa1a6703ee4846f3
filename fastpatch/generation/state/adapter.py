"""What every kind of state must do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastpatch.compat.caches import Layer


class Cursor(NamedTuple):
    """Where a recorded step writes, as int64 scalars on the device."""

    start: Tensor
    end: Tensor


class Layout(Protocol):
    """All about some layers' state but its values and length. It is hashable, and equal layouts share an adapter."""

    @property
    def nbytes(self) -> int:
        """For one layer."""

    def build(self, layers: int, device: torch.device) -> "Adapter": ...


class Adapter(Protocol):
    """Holds the state of some alike layers at fixed addresses. `length` counts the tokens that the cache has seen."""

    can_roll_back: bool  # whether a shorter length is all that it takes to forget tokens

    def load(self, layers: Sequence[Layer], length: int) -> None:
        """Takes the state of stock layers."""

    def export(self, layers: Sequence[Layer], length: int, *, copies: bool) -> None:
        """Gives stock layers the state, as copies or as views."""

    def bind(self, layers: Sequence[Layer], cursor: Cursor) -> None:
        """Makes copies of stock layers read and write this state, for one recorded step."""

    def collect(self, layers: Sequence[Layer]) -> None:
        """After that step, takes any state that it did not write in place."""

    def reorder(self, rows: Tensor, start: int, length: int) -> None:
        """Gives each row the state of the row that `rows` names. Before `start`, the two are alike."""

    def poison(self, length: int, value: float) -> None:
        """Fills the slots that a mask must hide."""

    def has_missed_step(self, before: Sequence[Layer], after: Sequence[Layer], length: int, poison: float) -> bool:
        """Whether a replay on poisoned state left a layer as it was. Stock's step led from `before` to `after`."""

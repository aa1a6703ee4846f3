"""What a new program must show on the call that it was traced on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs import closeness
from fastpatch.ops.core.operands import on_host_if_small

_ROWS_COMPARED = 16  # at each end of a result


class ProgramDiffers(Exception):
    """It may be the call's own fault, as with NaN in the inputs, so another call may do."""


def _are_identical(ours: Any, expected: Any) -> bool:
    if type(ours) is not type(expected):
        return False
    if isinstance(ours, Tensor):
        return (ours.dtype, ours.stride()) == (expected.dtype, expected.stride()) and torch.equal(
            *on_host_if_small(ours, expected)
        )
    if isinstance(ours, dict):
        ours, expected = list(ours.items()), list(expected.items())
    if isinstance(ours, tuple | list):
        return len(ours) == len(expected) and all(map(_are_identical, ours, expected))
    return ours == expected


def require_identical(ours: Any, expected: Any) -> None:
    """A trace has the operators of the layer as written, and so must give its very bits."""
    if not _are_identical(ours, expected):
        raise ProgramDiffers("gave other bits as a program")


def _ends_of(x: Tensor) -> Tensor:
    """On the host, where no kernel of torch's needs loading for the comparison."""
    rows = x.reshape(-1, x.shape[-1])
    return torch.cat([rows[:_ROWS_COMPARED].cpu(), rows[-_ROWS_COMPARED:].cpu()]).float()


def require_close(ours: Sequence[Tensor], replaced: Sequence[Tensor], residual: Tensor | None) -> None:
    """For a fused launch and the operators that it replaces. Those round before a sum, which may cancel."""
    floor = 0.0 if residual is None else float(_ends_of(residual).norm())
    for x, expected in zip(ours, replaced, strict=True):
        is_alike = (x.shape, x.dtype) == (expected.shape, expected.dtype)
        if not (is_alike and closeness.is_within(closeness.error(_ends_of(x), _ends_of(expected), floor), 0, x.dtype)):
            raise ProgramDiffers("has a fused linear layer that differs from its operators")

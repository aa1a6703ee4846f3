"""What a new program must show on the call that it was traced on."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs import closeness
from fastpatch.ops.core.dispatch import Gradients
from fastpatch.ops.core.operands import on_host_if_small, tensors_in

_ROWS_COMPARED = 16  # at each end of a result
_MOST_GRADIENT_ERROR = 0.1  # A wrong formula is off by far more, and the roundings of a layer in bf16 by far less.


class ProgramDiffers(Exception):
    """It may be the call's own fault, as with NaN in the inputs, so another call may do."""


def _are_identical(ours: Any, expected: Any, compares_strides: bool) -> bool:
    if type(ours) is not type(expected):
        return False
    if isinstance(ours, Tensor):
        is_alike = (ours.dtype, ours.requires_grad) == (expected.dtype, expected.requires_grad)
        is_alike &= not compares_strides or ours.stride() == expected.stride()
        return is_alike and torch.equal(*on_host_if_small(ours.detach(), expected.detach()))
    if isinstance(ours, dict):
        ours, expected = list(ours.items()), list(expected.items())
    if isinstance(ours, tuple | list):
        pairs = zip(ours, expected, strict=False)
        return len(ours) == len(expected) and all(_are_identical(*pair, compares_strides) for pair in pairs)
    return ours == expected


def require_identical(ours: Any, expected: Any, *, compares_strides: bool) -> None:
    """A trace has the operators of the layer as written, and so must give its very bits."""
    if not _are_identical(ours, expected, compares_strides):
        raise ProgramDiffers("gave other bits as a program")


def _ends_of(x: Tensor) -> Tensor:
    """On the host, where no kernel of torch's needs loading for the comparison."""
    rows = x.detach().reshape(-1, x.shape[-1] if x.dim() else 1)
    return torch.cat([rows[:_ROWS_COMPARED].cpu(), rows[-_ROWS_COMPARED:].cpu()]).float()


def require_close(
    ours: Tensor | Sequence[Tensor], replaced: Sequence[Tensor], dtype: torch.dtype, addend: Tensor | None
) -> None:
    """For a fused launch and the operators that it replaces. Those round before they add, and the sum may cancel."""
    floor = 0.0 if addend is None else float(_ends_of(addend).norm())
    for x, expected in zip(tensors_in([ours]), replaced, strict=True):
        is_alike = (x.shape, x.dtype) == (expected.shape, expected.dtype)
        precision = closeness.coarsest(x.dtype, dtype)
        if not (
            is_alike and closeness.is_within(closeness.error(_ends_of(x), _ends_of(expected), floor), 0, precision)
        ):
            raise ProgramDiffers("has a fused launch that differs from its operators")


def require_close_gradients(ours: Gradients, expected: Gradients) -> None:
    """For a backward half and autograd. A gradient that is zero in theory, as that of the keys' bias, is all noise."""
    if [x is None or (x.shape, x.dtype) for x in ours] != [x is None or (x.shape, x.dtype) for x in expected]:
        raise ProgramDiffers("has a backward half that gives other tensors than autograd")
    pairs = [(_ends_of(x), _ends_of(y)) for x, y in zip(ours, expected, strict=True) if x is not None and y is not None]
    floor = _MOST_GRADIENT_ERROR * statistics.median_high([0.0, *(float(y.norm()) for _, y in pairs)])
    if not all(closeness.error(x, y, floor) <= _MOST_GRADIENT_ERROR for x, y in pairs):
        raise ProgramDiffers("has a backward half that differs from autograd")

"""The sum over all axes but the last, as the gradient of a bias needs it. It accumulates in fp32, in a fixed order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned, as_rows
from fastpatch.ops.core.library import kernels

COLUMNS_EACH = 8  # A thread of the kernels that sum columns takes this many, so they need a multiple of it.


def odd_width(x: Tensor, *_: Any) -> str | None:
    """The `limit` of those kernels."""
    return f"a width of {x.shape[-1]}" if x.shape[-1] % COLUMNS_EACH else None


def _reference(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x[None].flatten(0, -2).sum(0, dtype=torch.promote_types(x.dtype, torch.float32)).to(dtype)


def _allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return new_empty(x, x.shape[-1:], dtype)


def _launch(x: Tensor, dtype: torch.dtype) -> Tensor:
    out, parts = _allocate(x, dtype), kernels.column_sum_parts(x)
    partials = new_empty(x, (parts, x.shape[-1]), torch.float32) if parts > 1 else None
    launch(kernels.column_sums, aligned(as_rows(x)), partials, out)
    return out


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return [grads[0].to(saved[0].dtype).expand_as(saved[0])]


column_sums = define_op(
    "column_sums",
    "(Tensor x, ScalarType dtype) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
    limit=odd_width,
    is_listed=True,
    falls_back_by_design=lambda x, _: bool(odd_width(x)),
)

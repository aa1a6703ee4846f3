"""Sum, max, min and the bitwise reductions along one axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.axis.layout import (
    KERNEL_TYPES,
    accumulator_dtype,
    as_outer_length_inner,
    checked_dim,
    chunk_count,
    sum_dtype,
)
from fastpatch.ops.core.checks import check_choice
from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.library import kernels

_BITWISE = {"bitand": torch.bitwise_and, "bitor": torch.bitwise_or, "bitxor": torch.bitwise_xor}
_OPS = ("sum", "max", "min", *_BITWISE)  # in the order of the kernel's ReduceOp


def reduce(x: Tensor, op: str, dim: int) -> Tensor:
    """Reduces `x` along `dim` with "sum", "max", "min", "bitand", "bitor" or "bitxor".

    Dtypes follow torch: integer sums are int64. Half types accumulate in fp32. Max and min keep NaN.
    """
    dim = checked_dim(x, dim)
    check_choice("op", op, _OPS)
    if op in _BITWISE and x.is_floating_point():
        raise TypeError(f"x: expected an integer or bool dtype for {op!r}, got {x.dtype}")
    if op in ("max", "min") and x.shape[dim] == 0:
        raise ValueError(f"x: expected at least one element along dim {dim} for {op!r}, got shape {tuple(x.shape)}")
    return _reduce(x, op, dim)


def _reference(x: Tensor, op: str, dim: int) -> Tensor:
    if op not in _BITWISE:
        return getattr(x, op if op == "sum" else f"a{op}")(dim)
    identity = x.new_zeros((*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    identity = ~identity if op == "bitand" else identity
    x = torch.cat([x, identity], dim)
    while x.shape[dim] > 1:
        x = _BITWISE[op](*(torch.cat([x, identity], dim) if x.shape[dim] % 2 else x).chunk(2, dim))
    return x.squeeze(dim)


def _allocate(x: Tensor, op: str, dim: int) -> Tensor:
    return new_empty(x, (*x.shape[:dim], *x.shape[dim + 1 :]), sum_dtype(x) if op == "sum" else x.dtype)


def reduce_chunks(x: Tensor, op: str, chunks: int, dtype: torch.dtype) -> Tensor:
    """One launch: contiguous [outer, length, inner] to [outer, chunks, inner]."""
    out = new_empty(x, (x.shape[0], chunks, x.shape[2]), dtype)
    launch(kernels.reduce, x, out, _OPS.index(op))
    return out


def reduce_into(out: Tensor, x: Tensor, op: str) -> None:
    """Reduces the middle axis of a contiguous [outer, length, inner] tensor."""
    if (chunks := chunk_count(x)) > 1:
        x = reduce_chunks(x, op, chunks, accumulator_dtype(x))
    launch(kernels.reduce, x, out.view(x.shape[0], 1, x.shape[2]), _OPS.index(op))


def _launch(x: Tensor, op: str, dim: int) -> Tensor:
    out = _allocate(x, op, dim)
    reduce_into(out, as_outer_length_inner(x, dim), op)
    return out


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: object) -> list[Tensor]:
    (x, out), (op, dim) = saved, settings
    grad = grads[0].unsqueeze(dim)
    if op == "sum":
        return [grad.expand_as(x)]
    winners = x == out.unsqueeze(dim)  # ties share the gradient, as in torch.amax
    return [grad / winners.sum(dim, keepdim=True) * winners]


_reduce = define_op(
    "reduce",
    "(Tensor x, str op, int dim) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=KERNEL_TYPES,
    gradient=_gradient,
    save=lambda arguments, out: (arguments[0], out),
)

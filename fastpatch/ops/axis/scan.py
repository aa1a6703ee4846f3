"""Inclusive prefix sums along one axis."""

from torch import Tensor

from fastpatch.ops.axis.layout import (
    KERNEL_TYPES,
    accumulator_dtype,
    as_outer_length_inner,
    checked_dim,
    chunk_count,
    sum_dtype,
)
from fastpatch.ops.axis.reduction import reduce_chunks
from fastpatch.ops.core.checks import check_bool
from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.library import kernels


def cumsum(x: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """Inclusive prefix sums along `dim`; with `reverse`, from the far end.

    Dtypes follow torch: integer sums are int64. Half types accumulate in fp32.
    """
    dim = checked_dim(x, dim)
    check_bool("reverse", reverse)
    return _cumsum(x, dim, reverse)


def _reference(x: Tensor, dim: int, reverse: bool) -> Tensor:
    wide = x.to(accumulator_dtype(x))
    return (wide.flip(dim).cumsum(dim).flip(dim) if reverse else wide.cumsum(dim)).to(sum_dtype(x))


def _allocate(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=sum_dtype(x))


def _launch(x: Tensor, dim: int, reverse: bool) -> Tensor:
    out = _allocate(x, dim, reverse)
    x = as_outer_length_inner(x, dim)
    chunk_sums = None
    if (chunks := chunk_count(x)) > 1:
        chunk_sums = _launch(reduce_chunks(x, "sum", chunks, accumulator_dtype(x)), 1, reverse)
    kernels.cumsum(x, chunk_sums, out, reverse)
    return out


_cumsum = define_op(
    "cumsum",
    "(Tensor x, int dim, bool reverse) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=KERNEL_TYPES,
    gradient=lambda saved, settings, grads, needs: [cumsum(grads[0], settings[0], not settings[1])],
    save=lambda tensors, out: (),
)

"""Brings tensors into the layouts that kernels read, copying only where a view cannot."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def is_packed(x: Tensor) -> bool:
    """Whether it is contiguous, and starts where a 16-byte access may."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def packed(x: Tensor) -> Tensor:
    return x if is_packed(x) else x.clone(memory_format=torch.contiguous_format)


def packed_or_none(x: Tensor | None) -> Tensor | None:
    return x if x is None or is_packed(x) else packed(x)


def has_rows_in_order(x: Tensor) -> bool:
    """Whether it is contiguous, or some columns of such a tensor, so that torch gives it a contiguous result."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return strides[-1] == 1 and all(outer >= inner > 0 for outer, inner in itertools.pairwise(strides))


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` if it is contiguous, else a matrix whose rows are."""
    return x if x.is_contiguous() else with_dense_rows(x.reshape(-1, x.shape[-1]))


def axis_order(strides: Sequence[int]) -> list[int]:
    """From the outermost in memory on, but with the last axis last."""
    return [*sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]), len(strides) - 1]


def in_memory_order(rowwise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function of rows and lays the result out like `x`, as element-wise torch code would.

    Callers may `.view` the result on that assumption, and a transposed view of heads is read without a copy.
    """
    order = list(torch.empty_like(x, device="meta").dim_order())
    if order[-1] != x.dim() - 1:
        out = rowwise(x)
        return torch.empty_like(x, dtype=out.dtype).copy_(out)
    return rowwise(x.permute(order)).permute([order.index(axis) for axis in range(x.dim())])


def has_aligned_rows(x: Tensor) -> bool:
    """Whether each row is dense and starts on 16 bytes."""
    *strides, last = x.stride()
    return last == 1 and x.data_ptr() % 16 == 0 and math.gcd(*strides) * x.element_size() % 16 == 0


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if a row does not start on 16 bytes or an axis is broadcast. A row is a multiple of 16 bytes."""
    return x if has_aligned_rows(x) and all(x.stride()) else x.clone(memory_format=torch.contiguous_format)

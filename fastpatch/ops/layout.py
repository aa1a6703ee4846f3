"""Brings tensors into the layouts that kernels read, copying only where a view cannot."""

from collections.abc import Callable

import torch
from torch import Tensor


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` if it is contiguous, else a matrix whose rows are."""
    return x if x.is_contiguous() else with_dense_rows(x.reshape(-1, x.shape[-1]))


def in_memory_order(rowwise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function of rows and lays the result out like `x`, as element-wise torch code would.

    Callers may `.view` the result on that assumption, and a transposed view of heads is read without a copy.
    """
    order = list(torch.empty_like(x, device="meta").dim_order())
    if order[-1] != x.dim() - 1:
        out = rowwise(x)
        return torch.empty_like(x, dtype=out.dtype).copy_(out)
    return rowwise(x.permute(order)).permute([order.index(axis) for axis in range(x.dim())])

"""What reduce and cumsum share: seeing a tensor as [outer, length, inner], and cutting a long axis into chunks."""

import math

import torch
from torch import Tensor

from fastpatch.ops.core.checks import REAL_TYPES, check_int, check_tensor
from fastpatch.ops.core.dispatch import FLOAT_TYPES

INTEGER_TYPES = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
KERNEL_TYPES = FLOAT_TYPES | {torch.int32, torch.int64}
_TILES_TO_FILL_A_GPU = 512
_LEAST_ELEMENTS_IN_A_TILE = 32768
_COLUMNS_IN_A_TILE = 64


def checked_dim(x: Tensor, dim: int) -> int:
    check_tensor("x", x)
    if x.dtype not in REAL_TYPES and x.dtype not in INTEGER_TYPES:
        raise TypeError(f"x: expected a float, integer or bool dtype, got {x.dtype}")
    check_int("dim", dim)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim: expected an axis of x, whose shape is {tuple(x.shape)}, got {dim}")
    return dim % x.dim()


def as_outer_length_inner(x: Tensor, dim: int) -> Tensor:
    return x.contiguous().view(math.prod(x.shape[:dim]), x.shape[dim], -1)


def chunk_count(x: Tensor) -> int:
    outer, length, inner = x.shape
    columns = min(inner, _COLUMNS_IN_A_TILE)
    tiles = outer * math.ceil(inner / columns)
    return max(min(_TILES_TO_FILL_A_GPU // tiles, length * columns // _LEAST_ELEMENTS_IN_A_TILE), 1)


def sum_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.int64


def accumulator_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64

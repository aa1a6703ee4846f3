"""A 4-bit weight as a plain matrix, for products of so many rows that reading it twice costs little."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import kernels
from fastpatch.ops.linear.weights import FourBit, Nested


def _described(data: Tensor, scales: Tensor, *others: Any) -> FourBit:
    """Here and below, the `others` are the three tensors of a Nested, the code, the block size and the dtype."""
    *nested, code, block_size, _ = others
    return FourBit(data, tuple(code), block_size, scales, None if nested[0] is None else Nested(*nested))


def _allocate(data: Tensor, scales: Tensor, *others: Any) -> Tensor:
    return data.new_empty((data.shape[0], 2 * data.shape[1]), dtype=others[-1])


def _launch(data: Tensor, scales: Tensor, *others: Any) -> Tensor:
    kernels.unpack_four_bit(data, scales, *others[:-1], out := _allocate(data, scales, *others))
    return out


_unpack = define_op(
    "unpack_four_bit",
    "(Tensor data, Tensor scales, Tensor? nested_code, Tensor? nested_scales, Tensor? nested_offset, float[] code, "
    "int block_size, ScalarType dtype) -> Tensor",
    reference=lambda *arguments: _described(*arguments).dequantize().to(arguments[-1]),
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.uint8},
    limit=lambda data, *_: None if is_packed(data) else "a weight that does not start on 16 bytes",
    falls_back_by_design=lambda *_: True,
)


def as_matrix(weight: Tensor | FourBit, dtype: torch.dtype) -> Tensor:
    """A 4-bit weight must be valid, and no slice of another."""
    if isinstance(weight, Tensor):
        return weight if weight.dtype is dtype else weight.to(dtype)
    return _unpack(weight.data, weight.scales, *(weight.nested or [None] * 3), weight.code, weight.block_size, dtype)

"""A packed weight as a plain matrix, for products of so many rows that reading it twice costs little."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.library import kernels
from fastpatch.ops.linear.weights import SETTINGS_SCHEMA, TENSORS_SCHEMA, Packed, Weight

STORED_TYPES = FLOAT_TYPES | {torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e8m0fnu}


def _allocate(*arguments: Any) -> Tensor:
    """Here and below, the `arguments` are a Packed's tensors and settings, and the dtype."""
    return new_empty(arguments[0], Packed.from_arguments(*arguments[:-1]).shape, arguments[-1])


def _reference(*arguments: Any) -> Tensor:
    return Packed.from_arguments(*arguments[:-1]).dequantize().to(arguments[-1])


def unpacked(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Launches the kernel on a matrix that has no `problem`."""
    if not weight.is_aligned():
        return weight.dequantize().to(dtype)
    out = new_empty(weight.data, weight.shape, dtype)
    launch(kernels.unpack, out, *weight.element, *weight.fields())
    return out


def _limit(*arguments: Any) -> str | None:
    return "a stack of experts" if arguments[0].dim() > 2 else Packed.from_arguments(*arguments[:-1]).problem()


_unpack = define_op(
    "unpack",
    f"({TENSORS_SCHEMA}, {SETTINGS_SCHEMA}, ScalarType dtype) -> Tensor",
    reference=_reference,
    launch=lambda *arguments: unpacked(Packed.from_arguments(*arguments[:-1]), arguments[-1]),
    allocate=_allocate,
    dtypes=STORED_TYPES,
    gradient=lambda *_: [None] * 6,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def as_matrix(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight if weight.dtype is dtype else weight.to(dtype)
    return _unpack(*weight.tensors, *weight.settings, dtype)

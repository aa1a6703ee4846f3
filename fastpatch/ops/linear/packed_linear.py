"""A linear layer on a quantised weight, at any number of rows. Only x and the bias get gradients.

Tensor cores read the weight as it is stored. For very many rows, for fp32 and on GPUs before 8.0, it is unpacked first.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed, packed_or_none
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.linear.matmul import project
from fastpatch.ops.linear.packed_tiling import PackedShape, PackedTiling, most_rows, packed_tiling
from fastpatch.ops.linear.unpack import STORED_TYPES, as_matrix, unpacked
from fastpatch.ops.linear.weights import SETTINGS_SCHEMA, TENSORS_SCHEMA, Packed


def _reference(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    """Here and below, the `weight` is a Packed's tensors and settings."""
    matrix = Packed.from_arguments(*weight).dequantize().to(x.dtype)
    return F.linear(x, matrix, None if bias is None else bias.to(x.dtype))


def _allocate(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return new_empty(x, (*x.shape[:-1], weight[0].shape[0]))


def _limit(x: Tensor, bias: Tensor | None, *weight: Any) -> str | None:
    described = Packed.from_arguments(*weight)
    if x.dtype not in FLOAT_TYPES or described.shape[1:] != x.shape[-1:] or described.data.device != x.device:
        return f"a {x.dtype} input of shape {tuple(x.shape)} on {x.device}"
    if bias is not None and (bias.shape, bias.device) != (described.shape[:1], x.device):
        return "a bias that is broadcast"
    return described.problem()


def _tiling(x: Tensor, weight: Packed) -> PackedTiling | None:
    rows, index = x.numel() // x.shape[-1], x.get_device()
    if not (x.dtype in HALF_TYPES and rows <= most_rows(x) and has_tensor_cores(index) and weight.is_aligned()):
        return None
    return packed_tiling(PackedShape(rows, x.shape[-1], (len(weight),), weight.element.bits, is_bare=True), index)


def _launch(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    bias = None if bias is None else as_matrix(bias, x.dtype)
    described = Packed.from_arguments(*weight)
    if not (tiling := _tiling(x, described)):
        return project(x, unpacked(described, x.dtype), bias)
    out = _allocate(x, bias, *weight)
    operands = packed(x), out, packed_or_none(bias)
    launch(kernels.packed_linear, *operands, *described.element, *described.fields(), *tiling.fields(x))
    return out


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    (bias, *tensors), grad = saved, grads[0]
    grad_x = grad @ as_matrix(Packed.from_arguments(*tensors, *settings), grad.dtype) if needs[0] else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0).to(bias.dtype) if needs[1] else None
    return grad_x, grad_bias, *[None] * len(tensors)


packed_product = define_op(
    "packed_linear",
    f"(Tensor x, Tensor? bias, {TENSORS_SCHEMA}, {SETTINGS_SCHEMA}) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=STORED_TYPES,
    gradient=_gradient,
    save=lambda arguments, _: arguments[1:8],
    limit=_limit,
    is_listed=True,
)


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on the dequantised weight, in the dtype of x. Autocast is for the caller to apply."""
    return packed_product(x, bias, *weight.tensors, *weight.settings)

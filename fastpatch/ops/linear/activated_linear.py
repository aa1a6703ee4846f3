"""activation(linear(x)) in one launch, for many rows. Only Hopper has a kernel; elsewhere cuBLAS serves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import has_wgmma, kernels


def kernel_limit(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> str | None:
    """Names what keeps the kernel from taking these CUDA tensors, or returns None."""
    if not has_wgmma(x.get_device()):
        return "GPUs, or builds, other than Hopper's"
    if x.dtype not in HALF_TYPES or any(t is not None and t.dtype is not x.dtype for t in (weight, bias)):
        return "tensors that are not all float16, or all bfloat16"
    if any(not size or size % 8 for size in weight.shape) or x.numel() >= 2**30 * weight.shape[1]:
        return f"shapes {tuple(x.shape)} and {tuple(weight.shape)}"
    return None


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, weight, bias))


def _allocate(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _packed(x: Tensor) -> Tensor:
    return x if is_packed(x) else x.clone(memory_format=torch.contiguous_format)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    out = _allocate(x, weight)
    kernels.activated_linear(_packed(x), _packed(weight), None if bias is None else _packed(bias), out, activation)
    return out


activated_linear = define_op(
    "activated_linear",
    "(Tensor x, Tensor weight, Tensor? bias, int activation) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=kernel_limit,
)

"""F.linear for the few rows of a decode step. The weight is read early, so no kernel still in flight may write it."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.dispatch import HALF_TYPES, define_op
from fastpatch.ops.library import has_tensor_cores, kernels

_MOST_ROWS = 4  # each block reads all of x, which with more rows rivals its share of the weight


def fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.is_cuda
        and x.dtype in HALF_TYPES
        and all(
            t.dtype is x.dtype and t.device == x.device and t.is_contiguous()
            for t in (x, weight, bias)
            if t is not None
        )
        and weight.dim() == 2
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and 0 < math.prod(x.shape[:-1]) <= _MOST_ROWS
        and 0 < min(weight.shape) <= max(weight.shape) < 2**30
        and weight.shape[1] % 8 == x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
        and has_tensor_cores(x.get_device())
    )


def _allocate(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _allocate(x, weight)
    kernels.matvec(x, weight, bias, out)
    return out


matvec = define_op(
    "matvec",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    reference=F.linear,
    launch=_launch,
    allocate=_allocate,
    limit=lambda *tensors: None if fits_kernel(*tensors) else "these shapes",
)

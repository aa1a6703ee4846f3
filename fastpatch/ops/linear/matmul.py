"""a @ b for matrices, plus a bias or an addend, in a dtype that may be wider than theirs. All sums are in fp32.

It is cuBLAS's product, called by our library, so that a launch list can hold it among our own kernels.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import has_tensor_cores, kernels


def _reference(a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch._C._DisableAutocast():
        product = F.linear(a, b.T, bias).to(dtype)
    return product if addend is None else product + addend


def _allocate(a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    return new_empty(a, (a.shape[0], b.shape[1]), dtype)


def _is_aligned(x: Tensor) -> bool:
    """Whether its rows or its columns are dense, lie apart, and start on 16 bytes."""
    (rows, columns), (down, across) = x.shape, x.stride()
    stride, size = (down, columns) if across == 1 else (across, rows)
    is_dense = min(rows, columns) > 1 and 1 in (down, across) and stride >= size
    return is_dense and math.gcd(stride, size) % 8 == 0 and x.data_ptr() % 16 == 0


def _launch(a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = _allocate(a, b, bias, addend, dtype)
    fits = (
        _is_aligned(a)
        and _is_aligned(b)
        and _is_aligned(out)
        and all(x is None or is_packed(x) for x in (bias, addend))
    )
    if not fits or (nbytes := kernels.matmul_workspace(a, b, bias, out)) < 0:
        return _reference(a, b, bias, addend, dtype)
    launch(kernels.matmul, a, b, bias, addend, out, new_empty(a, (nbytes,), torch.uint8) if nbytes else None)
    return out


@functools.cache
def _has_cublas(index: int) -> bool:
    return has_tensor_cores(index) and kernels.has_cublas()


def _limit(a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None, dtype: torch.dtype) -> str | None:
    is_typed = a.dtype in HALF_TYPES and b.dtype is a.dtype and dtype in (a.dtype, torch.float32)
    is_usual = (bias is None or bias.dtype is dtype is a.dtype) and (addend is None or addend.dtype is dtype)
    is_shaped = a.shape[1] == b.shape[0] and b.device == a.device
    return None if is_typed and is_usual and is_shaped and _has_cublas(a.get_device()) else "such operands"


matmul = define_op(
    "matmul",
    "(Tensor a, Tensor b, Tensor? bias, Tensor? addend, ScalarType dtype) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
    """F.linear for operands of one dtype, plus a residual that is shaped like the result."""
    width, depth = weight.shape
    addend = residual if residual is None else residual.reshape(-1, width)
    return matmul(x.reshape(-1, depth), weight.T, bias, addend, x.dtype).view(*x.shape[:-1], width)

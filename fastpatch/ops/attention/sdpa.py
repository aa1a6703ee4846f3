"""torch's SDPA, on one of its kernels that needs no plan.

On Hopper torch prefers cuDNN, which plans each new shape for 50 ms in each thread, and for 2 s with gradients. torch's
switches for its kernels are global, so the kernel is chosen here, for one call.
"""

import math
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, is_transformed
from fastpatch.ops.core.operands import needs_gradient

TORCH_SDPA = torch._C._nn.scaled_dot_product_attention  # Users may put another function in its place in F.
_ALIGNMENT = 8  # in elements, of a head for the flash kernel and of a bias's rows for the memory-efficient one


def _is_float(x: Any) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dtype in FLOAT_TYPES


class Attention(NamedTuple):
    """The arguments of F.scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def as_autocast_would(self) -> "Attention":
        if not torch.is_autocast_enabled(kind := self.query.device.type):
            return self
        dtype = torch.get_autocast_dtype(kind)
        if self.query.dtype is self.key.dtype is self.value.dtype is dtype and not _is_float(self.attn_mask):
            return self
        cast: list[Any] = [x.to(dtype) if _is_float(x) else x for x in self]
        return Attention(*cast)


def is_sdpa_replaced() -> bool:
    return F.scaled_dot_product_attention is not TORCH_SDPA


def unplanned_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """Takes the arguments of F.scaled_dot_product_attention, and gives its result without waiting for cuDNN."""
    if not (is_compiling() or is_sdpa_replaced()) and _might_reach_cudnn(call := Attention(*args, **kwargs)):
        if has_torch_function(call[:3]):
            return handle_torch_function(unplanned_sdpa, call[:3], *args, **kwargs)
        if (result := _on_another_kernel(call.as_autocast_would())) is not None:
            return result
    return F.scaled_dot_product_attention(*args, **kwargs)


def sdpa_on_any_layout(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For our ops, which take any view. torch's kernels fault on rows that do not start on 16 bytes."""
    if q.is_cuda and not is_compiling():
        q, k, v = (x if _rows_start_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return unplanned_sdpa(q, k, v, *args, **kwargs)


def _rows_start_aligned(x: Tensor) -> bool:
    """It reads no address, as a tensor under a transform has none."""
    return all(step * x.itemsize % 16 == 0 for step in (x.storage_offset(), *x.stride()[:-1]))


SDPA_FUNCTIONS = (TORCH_SDPA, unplanned_sdpa)  # as a function mode sees them


def _might_reach_cudnn(call: Attention) -> bool:
    return (
        all(type(x) is Tensor and x.is_cuda and x.dim() == 4 and not x.is_nested for x in call[:3])
        and (call.query.dtype in HALF_TYPES or torch.is_autocast_enabled("cuda"))
        and cuda.cudnn_sdp_enabled()
        and not is_transformed()
    )


def _on_another_kernel(call: Attention) -> Tensor | None:
    """None if neither kernel takes the call, or if the user has switched them off."""
    q, k, v, mask, dropout, is_causal, scale, is_grouped = call
    if not q.numel() or not len(q) == len(k) == len(v):
        return None
    fits_flash = mask is None and q.shape[3] % _ALIGNMENT == 0
    if fits_flash and cuda.can_use_flash_attention(cuda.SDPAParams(*call[:6], is_grouped)):
        return torch._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    if mask is not None and (is_causal or mask.dim() < 2 or mask.dtype not in (torch.bool, q.dtype)):
        return None
    if is_grouped:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    bias = None if mask is None else _as_bias(mask, q, k.shape[2])
    if not cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, bias, dropout, is_causal, False)):
        return None
    needs_grad = needs_gradient(q, k, v, bias)
    return torch._scaled_dot_product_efficient_attention(q, k, v, bias, needs_grad, dropout, is_causal, scale=scale)[0]


def _as_bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """An additive mask for each head and query, whose rows are aligned."""
    mask, spare = mask.expand(*mask.shape[:-1], keys), -keys % _ALIGNMENT
    if mask.dtype is torch.bool:
        mask = q.new_full((*mask.shape[:-1], keys + spare), -math.inf)[..., :keys].masked_fill_(mask, 0)
    elif mask.stride(-1) != 1 or any(step % _ALIGNMENT for step in (*mask.stride()[:-1], mask.storage_offset())):
        mask = F.pad(mask, (0, spare)).contiguous()[..., :keys]
    return mask.expand(*q.shape[:3], keys)

"""Stands in for transformers' SDPA function, and takes the calls on which our kernels are faster.

SDPA turns a mask into a bias and computes every score. Our kernel packs it into bits on the GPU, and skips the keys
that lie before or after all that a tile of queries sees. Nothing is read on the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.ops.attention.decode import decode_attention, decode_limit
from fastpatch.ops.attention.flash import attention, kernel_limit, runs_wgmma
from fastpatch.ops.core.dispatch import is_intercepted, launches_directly

_MOST_DRAFTS = 32  # so few queries against a cache are a decode step, which has a kernel of its own
# Without a mask, cuDNN is about as fast on shorter prompts, and faster on too few heads to fill the GPU. But below
# both sizes a call waits for the host, where cuDNN takes 50 ms to make a plan for each new length and thread.
_FEWEST_UNMASKED_QUERIES, _FEWEST_IN_ALL_HEADS = 2048, 32768


def is_full_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    """Whether it is boolean, with a row for each query."""
    return _is_plain_mask(mask, q, k) and (len(mask), mask.shape[2]) == (len(q), q.shape[2])


def _is_plain_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    """Whether it is boolean, and the same for all heads."""
    return (
        type(mask) is Tensor
        and (mask.dtype, mask.device, mask.dim()) == (torch.bool, q.device, 4)
        and len(mask) in (1, len(q))
        and mask.shape[1:] in ((1, q.shape[2], k.shape[2]), (1, 1, k.shape[2]))
    )


def _reaches_op(x: Any, y: Any, z: Any) -> bool:
    """A call that needs gradients keeps SDPA, and so its dropout masks."""
    if not is_intercepted():
        return launches_directly(x, y, z)
    return all(type(t) is Tensor and not (t.requires_grad and torch.is_grad_enabled()) for t in (x, y, z))


def _outruns_sdpa(q: Tensor, k: Tensor, is_causal: bool) -> bool:
    """Without a mask, only on Hopper: on an encoder's small heads, and on prompts of the sizes above."""
    if not (q.is_cuda and runs_wgmma(q.get_device())):
        return False
    if not is_causal:
        return q.shape[3] == 64
    is_long, fills_the_gpu = q.shape[2] >= _FEWEST_UNMASKED_QUERIES, q.shape[:3].numel() >= _FEWEST_IN_ALL_HEADS
    return q.shape[2] == k.shape[2] and is_long == fills_the_gpu and q.shape[3] in (64, 96, 128, 256)


def _attend_with_one_query(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float) -> Tensor | None:
    if not q.is_cuda or not (is_intercepted() if mask is None else is_full_mask(mask, q, k)) or decode_limit(q, k, v):
        return None
    if bias is not None and not (
        _reaches_op(bias, k, v)
        and (bias.dtype, bias.device, bias.shape[1:]) == (q.dtype, q.device, (q.shape[1], 1, k.shape[2]))
        and len(bias) in (1, len(q))
    ):
        return None
    return decode_attention(q, k, v, None if mask is None else mask[:, 0, 0], bias, None, scale, 0.0)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor | None:
    if options.get("dropout") or options.get("softcap") is not None or options.get("s_aux") is not None:
        return None
    if not _reaches_op(q, k, v) or q.dim() != 4 or k.dim() != 4 or k.shape != v.shape:
        return None
    (batch, heads, queries, size), kind = q.shape, q.device.type
    scale = size**-0.5 if options.get("scaling") is None else options["scaling"]
    if (
        (batch, heads, size) != (len(k), k.shape[1] * getattr(module, "num_key_value_groups", 1), k.shape[3])
        or not q.device == k.device == v.device
        or type(scale) not in (int, float)
        or (torch.is_autocast_enabled(kind) and q.dtype is not torch.get_autocast_dtype(kind))
    ):
        return None
    bias = options.get("position_bias")
    if queries == 1:
        return _attend_with_one_query(q, k, v, mask, bias, scale)
    is_draft = queries <= _MOST_DRAFTS and not 0 < queries == k.shape[2]
    if is_draft or bias is not None or (q.is_cuda and kernel_limit(q, k, v, None, None, scale)):
        return None
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        return attention(q, k, v, scale, bool(is_causal)) if _outruns_sdpa(q, k, is_causal) else None
    if not _is_plain_mask(mask, q, k):
        return None
    rows = mask.expand(batch, 1, queries, -1)
    return attention(q, k, v, scale, False, rows[:, 0] if rows.stride(2) else rows[:, 0, 0])


def sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and (out := _attend(module, q, k, v, args[0], kwargs)) is not None:
        return out, None
    return modeling.stock_sdpa()(module, q, k, v, *args, **kwargs)


class Table:
    """transformers' table of attention functions, with another in place of its own SDPA function."""

    def __init__(self, sdpa: Callable[..., Any]) -> None:
        self._sdpa = sdpa

    def __getattr__(self, name: str) -> Any:
        return getattr(modeling.attention_table(), name)

    def __getitem__(self, name: str) -> Any:
        return modeling.attention_table()[name]

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        function = modeling.attention_table().get_interface(*args, **kwargs)
        return self._sdpa if function is modeling.stock_sdpa() else function


DENSE_ATTENTION = Table(sdpa_or_kernel)

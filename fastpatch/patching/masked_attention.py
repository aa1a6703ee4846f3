"""Takes attention from SDPA when it has a boolean mask, of any pattern, and on Hopper also an encoder's without one.

SDPA turns a mask into a bias and computes every score. Our kernel packs it into bits on the GPU, and skips the keys
that lie before or after all that a tile of queries sees. Nothing is read on the host.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.ops.attention.flash import attention, kernel_limit, runs_wgmma
from fastpatch.ops.core.dispatch import is_intercepted, launches_directly

_MOST_DRAFTS = 32  # so few queries against a cache are a decode step, which has a kernel of its own
_OTHER_MATHS = ("position_bias", "softcap", "s_aux")


def _reaches_op(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A call that needs gradients keeps SDPA, and so its dropout masks."""
    if not is_intercepted():
        return launches_directly(q, k, v)
    return all(type(x) is Tensor and not (x.requires_grad and torch.is_grad_enabled()) for x in (q, k, v))


def _is_plain_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    return (
        type(mask) is Tensor
        and (mask.dtype, mask.device, mask.dim()) == (torch.bool, q.device, 4)
        and mask.shape[0] in (1, q.shape[0])
        and mask.shape[1:] in ((1, q.shape[2], k.shape[2]), (1, 1, k.shape[2]))
    )


def _outruns_sdpa(module: Any, q: Tensor, causal: bool | None) -> bool:
    """Without a mask, only on small heads."""
    is_causal = getattr(module, "is_causal", True) if causal is None else causal
    return not is_causal and q.shape[3] == 64 and q.is_cuda and runs_wgmma(q.get_device())


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor | None:
    if not _reaches_op(q, k, v) or options.get("dropout") or any(options.get(x) is not None for x in _OTHER_MATHS):
        return None
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not q.device == k.device == v.device:
        return None
    (batch, heads, queries, size), kind = q.shape, q.device.type
    scale = size**-0.5 if options.get("scaling") is None else options["scaling"]
    if (
        (queries <= _MOST_DRAFTS and not 1 < queries == k.shape[2])
        or (batch, heads, size) != (k.shape[0], k.shape[1] * getattr(module, "num_key_value_groups", 1), k.shape[3])
        or type(scale) not in (int, float)
        or (q.is_cuda and kernel_limit(q, k, v, None, None, scale))
        or (torch.is_autocast_enabled(kind) and q.dtype is not torch.get_autocast_dtype(kind))
    ):
        return None
    if mask is None:
        return attention(q, k, v, scale, False) if _outruns_sdpa(module, q, options.get("is_causal")) else None
    if not _is_plain_mask(mask, q, k):
        return None
    rows = mask.expand(batch, 1, queries, -1)
    return attention(q, k, v, scale, False, rows[:, 0] if rows.stride(2) else rows[:, 0, 0])


def sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for transformers' SDPA function."""
    if len(args) == 1 and (out := _attend(module, q, k, v, args[0], kwargs)) is not None:
        return out, None
    return modeling.stock_sdpa()(module, q, k, v, *args, **kwargs)

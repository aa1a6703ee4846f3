"""Attention on a few queries as one node of a trace, whether the model called SDPA or spelled it out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.ops.attention.decode import MOST_QUERIES, decode_limit
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, Attention
from fastpatch.ops.core.dispatch import hand_over

Maybe = Tensor | None


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe, scale: float, softcap: float) -> Tensor:
    """Like SDPA with grouped heads. It is only ever traced, and a pattern then turns it into our decode attention."""
    return hand_over(attention, q, k, v, mask, sinks, scale, softcap)


def are_queries_alike(mask: Maybe, sinks: Maybe) -> bool:
    """Whether all heads and queries of a row see the same keys, so that the queries can count as so many more heads."""
    return sinks is None and (mask is None or mask.shape[1:3] == (1, 1))


def _allocate(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe, *_: float) -> Tensor:
    """It is laid out as the kernel writes it."""
    batch, heads, queries, size = q.shape
    if queries == 1 or are_queries_alike(mask, sinks):
        return q.new_empty(q.shape)
    return q.new_empty(queries, batch, heads, size).permute(1, 2, 0, 3)


vars(attention)["allocate"] = _allocate


def takes(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe) -> bool:
    """Whether `attention` may be called with these tensors, of which the first three have four axes."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if k.shape != v.shape or not (q.numel() and k.numel()) or batch % len(k) or heads % k.shape[1]:
        return False
    if k.shape[3] != q.shape[3] or not q.device == k.device == v.device or decode_limit(q, k, v):
        return False
    if mask is not None and not (
        mask.dtype in (torch.bool, q.dtype)
        and (mask.dim(), mask.shape[-1:], mask.device) == (4, (keys,), q.device)
        and all(own in (1, full) for own, full in zip(mask.shape, q.shape[:3], strict=False))
        and (mask.shape[1] == 1 or mask.dtype is not torch.bool)
    ):
        return False
    return queries <= MOST_QUERIES and (are_queries_alike(mask, sinks) or 1 in (batch, queries))


class SdpaAsOneNode(TorchFunctionMode):
    """Beneath torch's functions, SDPA would already have become one of torch's kernels."""

    def __init__(self, is_traced: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_traced = is_traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SDPA_FUNCTIONS and set(types) <= {Tensor}:
            q, k, v, mask, dropout, is_causal, scale, is_grouped = Attention(*args, **kwargs or {}).as_autocast_would()
            is_plain = not (dropout or is_causal) and {q.dim(), k.dim(), v.dim()} == {4} and self._is_traced(q)
            if is_plain and (is_grouped or q.shape[1] == k.shape[1]) and takes(q, k, v, mask, None):
                return attention(q, k, v, mask, None, q.shape[3] ** -0.5 if scale is None else float(scale), 0.0)
        return func(*args, **(kwargs or {}))

"""Attention on a few queries as one node of a trace, whether the model called SDPA or spelled it out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.ops.attention.decode import MOST_QUERIES, decode_limit
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, Attention
from fastpatch.ops.core.dispatch import hand_over
from fastpatch.programs.decode.plan import Run

Maybe = Tensor | None


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe, scale: float, softcap: float) -> Tensor:
    """Like SDPA with grouped heads. It is only ever traced, and a pattern then chooses its kernel."""
    return hand_over(attention, q, k, v, mask, sinks, scale, softcap)


def are_queries_alike(mask: Maybe, sinks: Maybe) -> bool:
    """Whether all heads and queries of a row see the same keys, so that the queries can count as so many more heads."""
    return sinks is None and (mask is None or mask.shape[1:3] == (1, 1))


def _allocate(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe, *_: float) -> Tensor:
    """It is laid out as the kernel writes it."""
    batch, heads, queries, size = *q.shape[:3], v.shape[3]
    if queries == 1 or are_queries_alike(mask, sinks):
        return q.new_empty(batch, heads, queries, size)
    return q.new_empty(queries, batch, heads, size).permute(1, 2, 0, 3)


vars(attention)["allocate"] = _allocate


def _fits(mask: Maybe, q: Tensor, k: Tensor) -> bool:
    return mask is None or (
        mask.dtype in (torch.bool, q.dtype)
        and (mask.dim(), mask.shape[-1:], mask.device) == (4, k.shape[2:3], q.device)
        and all(own in (1, full) for own, full in zip(mask.shape, q.shape[:3], strict=False))
        and (mask.shape[1] == 1 or mask.dtype is not torch.bool)
    )


def takes(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, sinks: Maybe) -> bool:
    """Whether our decode attention can serve these tensors, of which the first three have four axes."""
    batch, heads, queries, size = q.shape
    if k.shape != v.shape or not (q.numel() and k.numel()) or batch % len(k) or heads % k.shape[1]:
        return False
    if k.shape[3] != size or not q.device == k.device == v.device or decode_limit(q, k, v) or not _fits(mask, q, k):
        return False
    return queries <= MOST_QUERIES and (are_queries_alike(mask, sinks) or 1 in (batch, queries))


class SdpaAsOneNode(TorchFunctionMode):
    """Beneath torch's functions, SDPA would already have become one of torch's kernels."""

    def __init__(self, run: Run, is_unwritten: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._run, self._is_unwritten = run, is_unwritten

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SDPA_FUNCTIONS and set(types) <= {Tensor} and self._run.allows("attention"):
            call = Attention(*args, **(kwargs or {})).as_autocast_would()
            if self._is_traced(call):
                scale = call.query.shape[3] ** -0.5 if call.scale is None else float(call.scale)
                return attention(*call[:4], None, scale, 0.0)
        return func(*args, **(kwargs or {}))

    def _is_traced(self, call: Attention) -> bool:
        q, k, v, mask = call[:4]
        if call.dropout_p or call.is_causal or {q.dim(), k.dim(), v.dim()} != {4} or q.device != self._run.plan.device:
            return False
        if takes(q, k, v, mask, None):
            return call.enable_gqa or q.shape[1] == k.shape[1]
        # Keys and values that the step itself makes may come from a latent cache, and then may differ in size.
        if not q.dtype is k.dtype is v.dtype or q.shape != (*v.shape[:2], 1, k.shape[3]) or k.shape[:3] != v.shape[:3]:
            return False
        return self._is_unwritten(k) and self._is_unwritten(v) and _fits(mask, q, k)

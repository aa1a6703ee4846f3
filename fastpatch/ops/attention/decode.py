"""Attention for a decode step: one query in each head, at a cost that follows the keys that it sees.

q is [batch, heads, 1, head_size]; k and v are [batch, kv_heads, keys, head_size]. `key_mask` is [batch, keys], true for
real keys. A scaled product becomes softcap * tanh(product / softcap), unless `softcap` is 0, and then gains the `bias`,
[batch or 1, heads, 1, keys]. `sinks`, [heads], are one more score in each softmax, which has no value. All have q's
dtype. The result is contiguous, [batch, 1, heads, head_size]. A query that sees no key gives zeros.

k and v may have fewer rows than q. Each then serves as many neighbouring rows, as an encoder's keys serve its beams.
They may also be stand-ins for a cache in pages (see pages.py).
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.flash import MAX_HEAD_SIZE, portable_is_forced
from fastpatch.ops.attention.pages import pages_behind, spelled_out, whole_stand_in
from fastpatch.ops.attention.sdpa import sdpa_on_any_layout
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned, contiguous, with_dense_rows
from fastpatch.ops.core.library import has_tensor_cores, kernels

Maybe = Tensor | None
MOST_QUERIES = 32  # so few queries against a cache are a decode step, as a draft's are
NO_TOKEN, NO_ROTATION = (None,) * 3, (*(None,) * 6, False, False, 0.0, 0.0, False)  # as the kernel's arguments


def decode_limit(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Names what keeps the kernel from taking these tensors, were they on a GPU, or returns None."""
    if q.dtype not in FLOAT_TYPES or not q.dtype == k.dtype == v.dtype:
        return f"{q.dtype} queries, {k.dtype} keys and {v.dtype} values"
    if q.shape[3] % 8 or q.shape[3] > MAX_HEAD_SIZE or v.shape[3] != q.shape[3]:
        return f"head sizes {q.shape[3]} and {v.shape[3]}"
    if not 0 < k.shape[2] < 2**30 or max(k.stride(2), v.stride(2)) >= 2**32:
        return "no keys, or too many"
    return None if not q.is_cuda or has_tensor_cores(q.get_device()) else "GPUs before compute capability 8.0"


def _reference(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, sinks: Maybe, scale: float, softcap: float
) -> Tensor:
    mask = bias
    if (keys := pages_behind(k)) and (values := pages_behind(v)):
        k, v, is_filled = spelled_out(keys, values, k.dtype)
        key_mask = is_filled if key_mask is None else key_mask & is_filled
        k, v = (x.where(key_mask[:, None, :, None], 0) for x in (k, v))  # A hidden slot may never have been written.
    if len(k) != len(q):
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    if key_mask is not None:
        mask = torch.where(key_mask[:, None, None], q.new_zeros(()) if bias is None else bias, -math.inf)
    if sinks is None and not softcap:
        return sdpa_on_any_layout(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2).contiguous()
    wide, groups = torch.promote_types(q.dtype, torch.float32), (len(q), k.shape[1], -1)
    scores = (q.to(wide).reshape(*groups, q.shape[3]) @ k.to(wide).mT * scale).view(*q.shape[:3], -1)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if mask is None else scores + mask
    log_sum = scores.logsumexp(-1, keepdim=True)
    log_sum = log_sum if sinks is None else log_sum.logaddexp(sinks.to(wide)[:, None, None])
    weights = (scores - log_sum.where(~log_sum.isneginf(), 0)).exp()
    return (weights.view(*groups, k.shape[2]) @ v.to(wide)).view(len(q), 1, q.shape[1], -1).to(q.dtype)


def _allocate(q: Tensor, *_: object) -> Tensor:
    return new_empty(q, (len(q), 1, q.shape[1], q.shape[3]))


def _aligned_keys(x: Tensor) -> Tensor:
    """Rows that share their keys, as the tokens of a draft do, read them in place."""
    return aligned(x) if x.stride(0) else aligned(x[0][None]).expand_as(x)


def launch_decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Maybe,
    bias: Maybe,
    sinks: Maybe,
    scale: float,
    softcap: float,
    *,
    lists: Maybe = None,
    is_settled: bool = False,
    token: tuple[Any, ...] = NO_TOKEN,
    rotation: tuple[Any, ...] = NO_ROTATION,
) -> Tensor:
    """`is_settled` says that no running kernel writes k, v, the sinks or the norms' weights, so they are read early."""
    is_portable = portable_is_forced()
    pages: tuple[Any, ...] = None, 0, 0
    if (keys := pages_behind(k)) and (values := pages_behind(v)):
        k, v, pages = whole_stand_in(k), whole_stand_in(v), (keys.table, keys.start, values.start)
        early = k, v, contiguous(sinks)
    else:
        early = _aligned_keys(k), _aligned_keys(v), contiguous(sinks)
    out, size = _allocate(q), kernels.decode_attention_scratch_bytes(q, k, pages[0], is_portable)
    scratch = new_empty(q, (size,), torch.uint8) if size else None
    pairs = zip((k, v, sinks), early, strict=True)
    is_settled = is_settled and all(x is None or y is None or x.data_ptr() == y.data_ptr() for x, y in pairs)
    scores = (None if x is None else with_dense_rows(x) for x in (key_mask, bias))
    settings = scale, softcap, is_settled, is_portable
    operands = aligned(q), *early[:2], *scores, early[2], lists, scratch, out
    launch(kernels.decode_attention, *operands, *settings, *pages, *token, *rotation)
    return out


decode_attention = define_op(
    "decode_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? bias, Tensor? sinks, float scale, float softcap)"
    " -> Tensor",
    reference=_reference,
    launch=launch_decode_attention,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.bool},
    limit=lambda q, k, v, *_: decode_limit(q, k, v),
    falls_back_by_design=lambda q, k, v, *_: decode_limit(q, k, v) is not None,
    is_listed=True,
)

"""Attention for a decode step: one query in each head, at a cost that follows the keys that it sees.

q is [batch, heads, 1, head_size]; k and v are [batch, kv_heads, keys, head_size]. `key_mask` is [batch, keys], true for
real keys. `bias` is [batch or 1, heads, 1, keys], in q's dtype. The result is contiguous, [batch, 1, heads, head_size].
A query that sees no key gives zeros.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.attention.flash import falls_back_by_design, kernel_limit
from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.layout import aligned, with_dense_rows
from fastpatch.ops.core.library import kernels


def _reference(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    mask = torch.where(key_mask[:, None, None], q.new_zeros(()) if bias is None else bias, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2).contiguous()


def _allocate(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(len(q), 1, q.shape[1], q.shape[3])


def _aligned_keys(x: Tensor) -> Tensor:
    """Rows that share their keys, as the tokens of a draft do, read them in place."""
    return aligned(x) if x.stride(0) else aligned(x[0][None]).expand_as(x)


def launch_decode_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor, bias: Tensor | None, scale: float, lists: Tensor | None = None
) -> Tensor:
    out, splits = _allocate(q), kernels.decode_attention_splits(q, k)
    partial = q.new_empty(*q.shape[:2], splits, q.shape[3] + 1, dtype=torch.float32)
    scores = with_dense_rows(key_mask), None if bias is None else with_dense_rows(bias)
    kernels.decode_attention(aligned(q), _aligned_keys(k), _aligned_keys(v), *scores, lists, partial, out, scale)
    return out


decode_attention = define_op(
    "decode_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor key_mask, Tensor? bias, float scale) -> Tensor",
    reference=_reference,
    launch=launch_decode_attention,
    allocate=_allocate,
    dtypes=HALF_TYPES | {torch.bool},
    limit=lambda q, k, v, _, __, scale: kernel_limit(q, k, v, None, None, scale),
    falls_back_by_design=falls_back_by_design,
)

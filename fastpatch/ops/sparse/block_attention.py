"""Attention over the lists of key blocks that block_selection makes. The layouts are those of `attention`."""

import math

import torch
from torch import Tensor

from fastpatch.ops.attention.decode import launch_decode_attention
from fastpatch.ops.attention.flash import falls_back_by_design, kernel_limit, launch_attention
from fastpatch.ops.attention.sdpa import sdpa_on_any_layout
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.sparse.block_selection import BLOCK, TILE, as_mask


def _attend(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, seen: Tensor, scale: float) -> Tensor:
    """`kept` is one tile's [batch, heads or kv_heads, 1, blocks]. `seen` is [batch or 1, 1, queries or 1, keys]."""
    keys = seen.shape[-1]
    kept = kept.repeat_interleave(q.shape[1] // kept.shape[1], 1).repeat_interleave(BLOCK, -1)[..., :keys]
    mask = torch.where(kept, q.new_zeros(()), -math.inf) + torch.where(seen, q.new_zeros(()), -math.inf)
    return sdpa_on_any_layout(q, k[:, :, :keys], v[:, :, :keys], mask, scale=scale, enable_gqa=True)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, lists: Tensor, scale: float, causal: bool
) -> Tensor:
    positions, end, outputs = torch.arange(k.shape[2], device=q.device), k.shape[2] - q.shape[2], []
    for tile, kept in zip(q.split(TILE, 2), as_mask(lists).split(1, 2), strict=True):
        start, end = end, end + tile.shape[2]
        seen = (positions[:end] <= positions[start:end, None] if causal else positions[None] >= 0)[None, None]
        seen = seen if key_mask is None else seen & key_mask[:, None, None, : seen.shape[3]]
        outputs.append(_attend(tile, k, v, kept, seen, scale).transpose(1, 2))
    return torch.cat(outputs, 1).contiguous()


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3])


def _launch(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, lists: Tensor, scale: float, causal: bool
) -> Tensor:
    if q.shape[2] == 1:
        assert key_mask is not None
        return launch_decode_attention(q, k, v, key_mask, None, None, scale, 0.0, lists=lists)
    return launch_attention(q, k, v, key_mask, None, None, scale, causal, 0, lists=lists)[0]


# A single query needs a key mask, and lists by kv head.
block_attention = define_op(
    "block_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor lists, float scale, bool causal) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.bool, torch.int32},
    limit=lambda q, k, v, *rest: kernel_limit(q, k, v, None, rest[2]),
    falls_back_by_design=falls_back_by_design,
)

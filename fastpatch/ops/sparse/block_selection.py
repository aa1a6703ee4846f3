"""Chooses the blocks of keys that each tile of queries, or each decode step, attends to.

The result is int32, [batch, heads, tiles, 2 + room]: the number of blocks kept, the number visible, and then the kept
ones in rising order. What follows them is undefined. A `tally` of two int64 has the two numbers added to it.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.attention.flash import allocate_packed_mask, falls_back_by_design, kernel_limit
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import aligned, contiguous, with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.sparse.pool import block_mean_pool

BLOCK, TILE = 64, 128  # keys in a block, and queries in a tile
KEY_GROUP, QUERY_GROUP = 8, 16  # tokens in one mean
DENSE_QUERIES = 32  # at the end of a causal text, where the question is. A tile that holds any skips nothing.
DENSE_STEPS = 32  # from a decode step that skips less than scoring reads
MOST_KEYS = 2**20  # a row of shares must fit in shared memory
_REFERENCE_TILES = 8  # that the reference scores at once
_DTYPES = FLOAT_TYPES | {torch.bool, torch.int64}


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def summarize(x: Tensor, mask: Tensor | None, group: int = KEY_GROUP) -> Tensor:
    """The means of [batch, heads, tokens, size] over groups of tokens."""
    return block_mean_pool(x.transpose(1, 2), group, mask=mask)


def as_mask(lists: Tensor) -> Tensor:
    """[batch, heads, tiles, room], true for the blocks that are kept."""
    entries, room = lists[..., 2:].long(), lists.shape[-1] - 2
    entries = entries.where(torch.arange(room, device=lists.device) < lists[..., :1], room)
    return lists.new_zeros(*lists.shape[:-1], room + 1, dtype=torch.bool).scatter(-1, entries, True)[..., :room]


def _room(keys: int) -> int:
    return 2 * _ceil_div(keys, 2 * BLOCK)  # kernels read two entries at a time


def _real_groups(key_mask: Tensor) -> Tensor:
    """Which groups of keys hold a real token: [batch, room, groups of a block]."""
    keys = key_mask.shape[1]
    return F.pad(key_mask, (0, _room(keys) * BLOCK - keys)).unflatten(1, (-1, BLOCK // KEY_GROUP, KEY_GROUP)).any(-1)


def _shares(q: Tensor, summaries: Tensor, real: Tensor, ends: Tensor, scale: float) -> Tensor:
    """[batch, heads, queries, room]: each query's softmax over the groups that lie before its end, by block."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide).unflatten(1, (summaries.shape[1], -1)) @ summaries.to(wide)[:, :, None].mT * scale
    scores = F.pad(scores.flatten(1, 2), (0, real[0].numel() - scores.shape[-1])).unflatten(-1, real.shape[1:])
    is_seen = torch.arange(real[0].numel(), device=q.device) < ends[:, None] // KEY_GROUP
    scores = scores.where(real[:, None, None] & is_seen.unflatten(1, real.shape[1:]), -math.inf)
    return scores.logsumexp(-1).softmax(-1)


def _choose(shares: Tensor, real: Tensor, diagonal: Tensor, last: Tensor, dense: Tensor, *limits: float) -> Tensor:
    """Makes the lists. For each tile: its first `diagonal` block, its `last` visible one, and if it is `dense`."""
    threshold, max_density = limits
    index, has_keys = torch.arange(shares.shape[-1], device=shares.device), real.any(-1)[:, None, None]
    visible = (has_keys & (index <= last[:, None])).expand_as(shares)
    is_near = (index >= diagonal[:, None] - 1) & (index <= diagonal[:, None] + TILE // BLOCK)
    forced = visible & (dense[:, None] | is_near | (has_keys.cumsum(-1) == 1))
    seen = visible.sum(-1, keepdim=True)
    wanted = visible & ~forced & ~(shares < threshold / seen.float())
    if max_density < 1:
        order = shares.nan_to_num(math.inf).where(wanted, -1).argsort(dim=-1, descending=True, stable=True)
        wanted = wanted & (order.argsort(-1) < (max_density * seen.float()).long() - forced.sum(-1, keepdim=True))
    kept = forced | wanted
    return torch.cat([kept.sum(-1, keepdim=True), seen, (~kept).byte().argsort(dim=-1, stable=True)], -1).int()


def _counted(lists: Tensor, tally: Tensor | None, counts: Tensor | int = 1) -> Tensor:
    if tally is not None:
        tally.add_(lists[..., :2].sum((0, 1, 2)) * counts)
    return lists


def _prefill_reference(
    q_means: Tensor, summaries: Tensor, key_mask: Tensor | None, tally: Tensor | None, *settings: Any
) -> Tensor:
    queries, keys, causal, scale, *limits = settings
    real = _real_groups(q_means.new_ones(1, keys, dtype=torch.bool) if key_mask is None else key_mask)
    starts, groups = torch.arange(keys - queries, keys, TILE, device=q_means.device), TILE // QUERY_GROUP
    q_means = F.pad(q_means, (0, 0, 0, len(starts) * groups - q_means.shape[2]))
    lists, within = [], torch.arange(0, TILE, QUERY_GROUP, device=q_means.device)
    for means, start in zip(q_means.split(_REFERENCE_TILES * groups, 2), starts.split(_REFERENCE_TILES), strict=True):
        if causal:
            ends, last_keys = (start[:, None] + within).flatten(), (start + TILE).clamp(max=keys) - 1
            dense = start + TILE > keys - DENSE_QUERIES
        else:  # The first tile holds any class token, from which the model's answer is read.
            ends, last_keys = start.new_full((1,), keys + KEY_GROUP - 1), torch.full_like(start, keys - 1)
            dense = start == 0
        shares = _shares(means, summaries, real, ends, scale).unflatten(2, (-1, groups)).mean(3)
        lists.append(_choose(shares, real, start // BLOCK, last_keys // BLOCK, dense, *limits))
    return _counted(torch.cat(lists, 2), tally)


def _allocate_prefill(
    q_means: Tensor, summaries: Tensor, key_mask: Tensor | None, tally: Tensor | None, *settings: Any
) -> Tensor:
    queries, keys = settings[:2]
    return q_means.new_empty(*q_means.shape[:2], _ceil_div(queries, TILE), 2 + _room(keys), dtype=torch.int32)


def _launch_prefill(
    q_means: Tensor, summaries: Tensor, key_mask: Tensor | None, tally: Tensor | None, *settings: Any
) -> Tensor:
    lists = _allocate_prefill(q_means, summaries, key_mask, tally, *settings)
    packed = None if key_mask is None else allocate_packed_mask(lists, 1, settings[1])
    kernels.select_for_prefill(
        aligned(q_means), aligned(summaries), contiguous(key_mask), packed, lists, tally, *settings
    )
    return lists


_select_for_prefill = define_op(
    "select_for_prefill",
    "(Tensor q_means, Tensor summaries, Tensor? key_mask, Tensor(a!)? tally, SymInt queries, SymInt keys, "
    "bool causal, float scale, float threshold, float max_density) -> Tensor",
    reference=_prefill_reference,
    launch=_launch_prefill,
    allocate=_allocate_prefill,
    dtypes=_DTYPES,
    limit=lambda q_means, summaries, *rest: kernel_limit(q_means, summaries, summaries, None, rest[5]),
    falls_back_by_design=falls_back_by_design,
)


def select_for_prefill(
    q: Tensor, k: Tensor, key_mask: Tensor | None, tally: Tensor | None, causal: bool, scale: float, *limits: float
) -> Tensor:
    """A list for each head and tile. The last query stands at the last key. `limits` are threshold and max_density."""
    queries, keys = q.shape[2], k.shape[2]
    q_means = summarize(q, None if key_mask is None else key_mask[:, keys - queries :], QUERY_GROUP)
    return _select_for_prefill(q_means, summarize(k, key_mask), key_mask, tally, queries, keys, causal, scale, *limits)


def _decode_reference(
    q: Tensor, k: Tensor, key_mask: Tensor, summaries: Tensor, position: Tensor, *rest: Any
) -> Tensor:
    dense_until, tally, fewest_keys, scale, *limits = rest
    group = position // KEY_GROUP
    tokens = group * KEY_GROUP + torch.arange(KEY_GROUP, device=q.device)
    held = tokens.clamp(max=k.shape[2] - 1)
    mean = summarize(k[:, :, held], key_mask[:, held])
    summaries.index_copy_(2, group, mean.where(position == tokens[-1], summaries[:, :, group]))
    real, diagonal, dense = _real_groups(key_mask), position // BLOCK, position + 1 < fewest_keys
    # Not the mean: that dilutes the one head that looks a fact up.
    shares = _shares(q, summaries, real, position, scale).unflatten(1, (k.shape[1], -1)).amax(2)
    lists = _choose(shares, real, diagonal, diagonal, dense, *limits)
    if dense_until is not None:
        kept, visible, is_unscored = lists[:, :, 0, 0], lists[:, :, 0, 1], position < dense_until
        gains_nothing = (visible - kept) * 2 * KEY_GROUP < visible
        dense_until.copy_(torch.where(gains_nothing & ~is_unscored & ~dense, position + DENSE_STEPS, dense_until))
        every_block = torch.cat([diagonal + 1, diagonal + 1, torch.arange(lists.shape[3] - 2, device=q.device)])
        lists = torch.where(is_unscored[:, :, None, None], every_block.int(), lists)
    return _counted(lists, tally, ~dense)


def _allocate_decode(q: Tensor, k: Tensor, *_: object) -> Tensor:
    return k.new_empty(*k.shape[:2], 1, 2 + _room(k.shape[2]), dtype=torch.int32)


def _launch_decode(q: Tensor, k: Tensor, key_mask: Tensor, summaries: Tensor, *rest: Any) -> Tensor:
    lists = _allocate_decode(q, k)
    scores = q.new_empty(*q.shape[:2], lists.shape[3] - 2, dtype=torch.float32)
    kernels.select_for_decode(aligned(q), aligned(k), with_dense_rows(key_mask), summaries, scores, lists, *rest)
    return lists


# One list for each group of heads that share their keys. `position`, of shape [1], is the query's. The contiguous
# `summaries` must be right for the groups before its own, and get that one with its last key. With under `fewest_keys`,
# all blocks are kept and none is tallied. Before the position in `dense_until`, [batch, kv_heads], a list takes all
# blocks unscored; a step that skips less than scoring reads moves that on.
select_for_decode = define_op(
    "select_for_decode",
    "(Tensor q, Tensor k, Tensor key_mask, Tensor(a!) summaries, Tensor position, Tensor(b!)? dense_until, "
    "Tensor(c!)? tally, int fewest_keys, float scale, float threshold, float max_density) -> Tensor",
    reference=_decode_reference,
    launch=_launch_decode,
    allocate=_allocate_decode,
    dtypes=_DTYPES,
    limit=lambda q, k, *rest: kernel_limit(q, k, k, None, rest[6]),
    falls_back_by_design=falls_back_by_design,
)

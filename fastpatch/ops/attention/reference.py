"""Attention in PyTorch, a chunk of queries at a time. flash.py describes the layouts."""

import math

import torch
from torch import Tensor

from fastpatch.ops.attention import dropout as attention_dropout
from fastpatch.ops.attention.sdpa import sdpa_on_any_layout

_MOST_SCORES = 2**28  # that are held at once


def _additive_mask(
    q: Tensor, keys: int, last_position: int, causal: bool, key_mask: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """What is added to the scores of a run of queries. Contiguous: SDPA's fast kernels refuse any other."""
    queries, mask = q.shape[2], None
    if bias is not None or (causal and last_position - queries + 2 < keys):
        distance = torch.arange(-last_position, keys - last_position + queries - 1, device=q.device)
        if bias is None:
            line = q.new_zeros(1, len(distance))
        else:
            radius = bias.shape[1] // 2
            wide = torch.promote_types(q.dtype, torch.float32)  # a gradient adds up along the diagonals
            line = bias.to(wide if bias.requires_grad else q.dtype).index_select(
                1, distance.clamp(-radius, radius) + radius
            )
        if causal:
            line = line.masked_fill(distance > 0, -math.inf)
        mask = line.unfold(1, keys, 1).flip(1).to(q.dtype).contiguous()[None]
    if key_mask is not None:
        seen = key_mask[:, None, None] if key_mask.dim() == 2 else key_mask[:, None]
        mask = torch.where(seen, q.new_zeros(()) if mask is None else mask, -math.inf)
    return mask


def _explicit_softmax(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, factors: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention from matmuls. Unlike SDPA, it gives the log-sum-exp, takes our dropout and has a second derivative."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * scale
    if mask is not None:
        scores = (scores + mask).masked_fill(mask.isneginf(), -math.inf)  # keeps NaN from an empty row's gradient
    log_sum = scores.logsumexp(-1, keepdim=True)
    weights = (scores - log_sum.where(~log_sum.isneginf(), 0)).exp()
    return ((weights if factors is None else weights * factors) @ v.to(wide)).to(q.dtype), log_sum[..., 0]


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    dropped_levels: int,
    wants_log_sum_exp: bool,
    first_entry: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp. If that is not wanted, the output stands in its place.

    Dropout draws the masks of the batch entries from `first_entry` on.
    """
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if k.shape[1] != heads:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    sizes = batch, heads, queries, keys
    factors = None if seed is None else attention_dropout.factors(seed, dropped_levels, *sizes, first_entry)
    run_length = max(_MOST_SCORES // max(heads * keys * (1 if key_mask is None else batch), 1), 16)
    outputs, log_sums, end = [], [], 0
    for run in q.split(run_length, 2) if queries > run_length else (q,):
        start, end = end, end + run.shape[2]
        seen = key_mask if key_mask is None or key_mask.dim() == 2 else key_mask[:, start:end]
        mask = _additive_mask(run, keys, keys - queries + end - 1, causal, seen, bias) if queries and keys else None
        if wants_log_sum_exp or factors is not None:
            out, log_sum = _explicit_softmax(
                run, k, v, mask, None if factors is None else factors[:, :, start:end], scale
            )
            log_sums.append(log_sum)
        else:
            out = sdpa_on_any_layout(run, k, v, mask, scale=scale)
        outputs.append(out.transpose(1, 2))
    out = outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1)
    return out, torch.cat(log_sums, 2) if wants_log_sum_exp else out

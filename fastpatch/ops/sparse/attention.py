"""Attention that skips the blocks of keys whose means score low."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.attention.flash import attention, kernel_limit
from fastpatch.ops.attention.sdpa import sdpa_on_any_layout
from fastpatch.ops.core.checks import check_bool, check_float_tensor, check_number, check_tensor
from fastpatch.ops.core.dispatch import warn_once
from fastpatch.ops.sparse.block_attention import block_attention
from fastpatch.ops.sparse.block_selection import MOST_KEYS, select_for_decode, select_for_prefill, summarize
from fastpatch.ops.sparse.config import SparseAttentionConfig, as_config, fewest_keys


class KeptSummaries(NamedTuple):
    """The means of groups of keys, which a static cache keeps so that a decode step need not read every key."""

    means: Tensor
    position: Tensor  # of the newest key, [1]
    dense_until: Tensor | None = None  # [batch, kv_heads]: see select_for_decode


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: SparseAttentionConfig | bool = True,
    *,
    causal: bool = True,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Approximate attention on [b, h, s, d]. k and v may have fewer heads, and earlier tokens, than q.

    Without `causal`, every query sees every key, and unequal numbers of them mean cross-attention, which is dense.
    `scale` defaults to d ** -0.5. `mask` ([b, keys], true or non-zero for real tokens) leaves padding out. With fewer
    keys than the config's `min_length` the attention is dense. So it is when a gradient is needed, with one warning.
    """
    config = as_config("config", config)
    check_bool("causal", causal)
    _check_operands(q, k, v, mask, causal)
    if scale is not None:
        check_number("scale", scale)
    scale, mask = q.shape[3] ** -0.5 if scale is None else float(scale), None if mask is None else mask.bool()
    if is_sparse(q, k, v, config, causal):
        return block_attention(q, k, v, *select(q, k, mask, scale, config, causal=causal), scale, causal).transpose(
            1, 2
        )
    if _has_sparse_shape(q, k, config, causal):
        warn_once("fastpatch is using dense attention: sparse attention has no gradient; try torch.no_grad()", 3)
    causal = causal and q.shape[2] != 1
    if mask is None and (not causal or q.shape[2] == k.shape[2]):
        return sdpa_on_any_layout(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    has_kernel = q.is_cuda and not _needs_gradient(q, k, v) and not kernel_limit(q, k, v, None, scale)
    if has_kernel:
        return attention(q, k, v, scale, causal, mask).transpose(1, 2)
    seen = q.new_ones(q.shape[2] if causal else 1, k.shape[2], dtype=torch.bool)
    seen = seen.tril(k.shape[2] - len(seen))
    seen = seen if mask is None else seen & mask[:, None, None]
    return sdpa_on_any_layout(q, k, v, seen, scale=scale, enable_gqa=True)


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _has_sparse_shape(q: Tensor, k: Tensor, config: SparseAttentionConfig, causal: bool) -> bool:
    queries, keys = q.shape[2], k.shape[2]
    return (causal or queries == keys) and keys >= fewest_keys(config, queries) and q.numel() > 0


def is_sparse(q: Tensor, k: Tensor, v: Tensor, config: SparseAttentionConfig, causal: bool = True) -> bool:
    return _has_sparse_shape(q, k, config, causal) and not _needs_gradient(q, k, v)


def select(
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    scale: float,
    config: SparseAttentionConfig,
    tally: Tensor | None = None,
    kept: KeptSummaries | None = None,
    *,
    causal: bool = True,
) -> tuple[Tensor | None, Tensor]:
    """Chooses the blocks to attend to, as a key mask and lists for block_attention. Without `kept`, reads all keys."""
    keys, threshold, cap = k.shape[2], float(config.threshold), float(config.max_density or 1)
    if keys > MOST_KEYS:
        raise ValueError(f"sparse attention: expected at most {MOST_KEYS} keys, got {keys}")
    q, k = q.detach(), k.detach()
    if q.shape[2] > 1:
        return key_mask, select_for_prefill(q, k, key_mask, tally, causal, scale, threshold, cap)
    # The largest of a group's shares runs above each head's own. The power is fitted on groups of three.
    threshold *= (q.shape[1] // k.shape[1]) ** (1 / 6)
    if key_mask is None:
        key_mask = k.new_ones(len(k), keys, dtype=torch.bool)
        kept = kept or KeptSummaries(summarize(k, None), k.new_full((1,), keys - 1, dtype=torch.long))
    elif kept is None:  # a static cache has spare room after the newest key
        newest = (key_mask.any(0) * torch.arange(keys, device=k.device)).amax(0, keepdim=True)
        kept = KeptSummaries(summarize(k, key_mask), newest)
    kept = kept._replace(dense_until=None) if cap < 1 else kept
    return key_mask, select_for_decode(q, k, key_mask, *kept, tally, fewest_keys(config, 1), scale, threshold, cap)


def _check_operands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        check_float_tensor(name, x)
        if x.dim() != 4 or not x.shape[1] or not x.shape[3]:
            raise ValueError(f"{name}: expected shape [batch, heads, tokens, head size], got {tuple(x.shape)}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name}: expected the dtype of q, {q.dtype}, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name}: expected the device of q, {q.device}, got {x.device}")
    batch, heads, queries, size = q.shape
    fewest = queries if causal else 0
    if len(k) != batch or heads % k.shape[1] or k.shape[2] < fewest or k.shape[3] != size:
        expected = f"[{batch}, a divisor of {heads}, {f'at least {fewest}' if causal else 'keys'}, {size}]"
        raise ValueError(f"k: expected shape {expected}, to suit q, got {tuple(k.shape)}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v: expected a shape that starts like k's, {tuple(k.shape[:3])}, got {tuple(v.shape)}")
    if mask is not None:
        check_tensor("mask", mask)
        if mask.is_floating_point() or mask.is_complex():  # an additive mask would be read the wrong way round
            raise TypeError(f"mask: expected a bool or integer dtype, got {mask.dtype}")
        if (mask.shape, mask.device) != ((batch, k.shape[2]), q.device):
            expected = f"shape {(batch, k.shape[2])} on {q.device}"
            raise ValueError(f"mask: expected {expected}, got {tuple(mask.shape)} on {mask.device}")

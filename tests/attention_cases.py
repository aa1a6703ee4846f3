"""Attention by its formula in fp64, and operands for it."""

import math

import torch


def formula(q, k, v, scale, causal, key_mask=None, bias=None, factors=1, shift=0):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * scale + shift
    positions = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)
    distance = torch.arange(k.shape[2], device=q.device) - positions[:, None]
    if bias is not None:
        radius = bias.shape[1] // 2
        scores = scores + bias.double()[:, distance.clamp(-radius, radius) + radius]
    if causal:
        scores = scores.masked_fill(distance > 0, -math.inf)
    if key_mask is not None:
        scores = scores.masked_fill(~key_mask.reshape(len(q), 1, -1, k.shape[2]), -math.inf)
    weights = scores.softmax(-1).where(~scores.isneginf(), 0)
    return (weights * factors @ v).transpose(1, 2), scores.logsumexp(-1)


def operands(device, dtype, queries, keys, head_size=64, batch=2, heads=4, kv_heads=4):
    """Transposed views, as projections give them."""
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, head_size, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]

"""Attention for a decode step on a latent cache, as DeepSeek's, whose entries are all heads' keys and their values too.

The queries are [batch, 1, heads, size] and the keys [batch, 1, keys, size], each as a latent part and a rotary part.
A score is the scaled sum of the two parts' products. `key_mask` is [batch, keys], true for real keys. The result is
each head's weighted sum of the latents, contiguous and in the shape of `q_latent`. A row that sees no key gives zeros.
"""

import math

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.layout import aligned, with_dense_rows
from fastpatch.ops.core.library import has_tensor_cores, kernels

_LARGEST_LATENT, _LARGEST_KEY = 512, 576
_HEADS_OF_A_BLOCK, _KEYS_OF_A_TILE, _MOST_SPLITS = 16, 64, 128


def latent_limit(latents: Tensor, rotary_keys: Tensor) -> str | None:
    """Names what keeps the kernel from taking these keys, or returns None. On the CPU, any float will do."""
    latent, rotary = latents.shape[3], rotary_keys.shape[3]
    if latent % 16 or rotary % 16 or not rotary or not 0 < latent <= min(_LARGEST_LATENT, _LARGEST_KEY - rotary):
        return f"keys of sizes {latent} and {rotary}"
    if not 0 < latents.shape[2] < 2**30:
        return "no keys, or too many"
    if latents.is_cuda and not (latents.dtype in HALF_TYPES and has_tensor_cores(latents.get_device())):
        return f"{latents.dtype} on this GPU"
    return None


def _reference(
    q_latent: Tensor, q_rotary: Tensor, latents: Tensor, rotary_keys: Tensor, key_mask: Tensor | None, scale: float
) -> Tensor:
    wide = torch.promote_types(latents.dtype, torch.float32)
    values = latents.to(wide)
    scores = (q_latent.to(wide) @ values.mT + q_rotary.to(wide) @ rotary_keys.to(wide).mT) * scale
    if key_mask is None:
        return (scores.softmax(-1) @ values).to(latents.dtype)
    shown = key_mask[:, None, None]
    weights = scores.where(shown, -math.inf).softmax(-1).where(shown, 0)
    return (weights @ values.where(shown.mT, 0)).to(latents.dtype)


def _allocate(q_latent: Tensor, *_: object) -> Tensor:
    return q_latent.new_empty(q_latent.shape)


def _launch(
    q_latent: Tensor, q_rotary: Tensor, latents: Tensor, rotary_keys: Tensor, key_mask: Tensor | None, scale: float
) -> Tensor:
    (batch, _, heads, size), out = q_latent.shape, _allocate(q_latent)
    room = 2 * torch.cuda.get_device_properties(out.device).multi_processor_count  # for blocks at once
    wanted = max(room // (batch * math.ceil(heads / _HEADS_OF_A_BLOCK)), 1)
    splits = min(wanted, math.ceil(latents.shape[2] / _KEYS_OF_A_TILE), _MOST_SPLITS)
    scratch = (out.new_empty(batch, heads, splits, *rest, dtype=torch.float32) for rest in ([size], []))
    operands = map(aligned, (q_latent, q_rotary, latents, rotary_keys))
    kernels.latent_attention(*operands, None if key_mask is None else with_dense_rows(key_mask), *scratch, out, scale)
    return out


latent_attention = define_op(
    "latent_attention",
    "(Tensor q_latent, Tensor q_rotary, Tensor latents, Tensor rotary_keys, Tensor? key_mask, float scale) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=HALF_TYPES | {torch.bool},
    limit=lambda q_latent, q_rotary, latents, rotary_keys, *_: latent_limit(latents, rotary_keys),
)

"""Flash attention with a relative position bias that is looked up, never built.

q is [batch, heads, queries, head_size]; k and v are [batch, kv_heads, keys, head_size]. The last query stands at the
last key. `key_mask` is [batch, keys], true for real keys. `bias` is [heads, 2 * radius + 1], by key position minus
query position, and its ends serve all greater distances. A query that sees no key gives zeros and a log-sum-exp of
-inf.
"""

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.dispatch import HALF_TYPES, define_op
from fastpatch.ops.layout import aligned, contiguous
from fastpatch.ops.library import has_tensor_cores, kernels

MAX_BIAS_RADIUS = 1024  # the table must fit in shared memory
_REFERENCE_SCORES = 2**28  # the most that the reference holds at once
Maybe = Tensor | None


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, key_mask: Maybe = None, bias: Maybe = None
) -> Tensor:
    """The result is contiguous, [batch, queries, heads, head_size]."""
    return _attention(q, k, v, key_mask, bias, scale, causal, False)[0]


def attention_with_log_sum_exp(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, key_mask: Maybe = None, bias: Maybe = None
) -> tuple[Tensor, Tensor]:
    """Also returns the log-sum-exp of each query's scores, [batch, heads, queries] in fp32."""
    return _attention(q, k, v, key_mask, bias, scale, causal, True)


def _portable_is_forced() -> bool:
    return os.environ.get("FASTPATCH_PORTABLE_ATTENTION") == "1"


def runs_wgmma(index: int) -> bool:
    return (
        torch.cuda.get_device_capability(index)[0] == 9
        and "sm_90a" in kernels.architectures()
        and not _portable_is_forced()
    )


def kernel_limit(q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, scale: float, *_: bool) -> str | None:
    """What about these CUDA tensors the kernel does not take."""
    if q.dtype not in HALF_TYPES or not q.dtype == k.dtype == v.dtype:
        return str(next((x.dtype for x in (q, k, v) if x.dtype not in HALF_TYPES), "mixed dtypes"))
    if q.shape[3] % 8 or q.shape[3] > 256 or v.shape[3] != q.shape[3]:
        return f"head sizes {q.shape[3]} and {v.shape[3]}"
    if not scale > 0 or not k.shape[2]:
        return "a scale that is not positive, or no keys"
    if bias is not None and bias.shape[1] > 2 * MAX_BIAS_RADIUS + 1:
        return f"a bias that reaches past {MAX_BIAS_RADIUS} tokens"
    return None if has_tensor_cores(q.get_device()) else "GPUs, or builds, before compute capability 8.0"


def _additive_mask(q: Tensor, keys: int, last_position: int, causal: bool, key_mask: Maybe, bias: Maybe) -> Maybe:
    """What is added to the scores of a run of queries. Contiguous: SDPA's fast kernels refuse any other."""
    queries, mask = q.shape[2], None
    if bias is not None or (causal and last_position - queries + 2 < keys):
        distance = torch.arange(-last_position, keys - last_position + queries - 1, device=q.device)
        if bias is None:
            line = q.new_zeros(1, len(distance))
        else:
            radius = bias.shape[1] // 2
            line = bias.to(q.dtype).index_select(1, distance.clamp(-radius, radius) + radius)
        if causal:
            line = line.masked_fill(distance > 0, -math.inf)
        mask = line.unfold(1, keys, 1).flip(1).contiguous()[None]
    if key_mask is not None:
        mask = torch.where(key_mask[:, None, None], q.new_zeros(()) if mask is None else mask, -math.inf)
    return mask


def _reference(q: Tensor, k: Tensor, v: Tensor, key_mask: Maybe, bias: Maybe, *settings: Any) -> tuple[Tensor, Tensor]:
    scale, causal, wants_log_sum_exp = settings
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if k.shape[1] != heads:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    run_length = max(_REFERENCE_SCORES // max(heads * keys * (1 if key_mask is None else batch), 1), 16)
    outputs, log_sums, last_position = [], [], keys - queries - 1
    for run in q.split(run_length, 2) if queries > run_length else (q,):
        last_position += run.shape[2]
        mask = _additive_mask(run, keys, last_position, causal, key_mask, bias) if queries and keys else None
        outputs.append(F.scaled_dot_product_attention(run, k, v, mask, scale=scale).transpose(1, 2))
        if wants_log_sum_exp:
            scores = run.float() @ k.float().mT * scale
            log_sums.append((scores if mask is None else scores + mask.float()).logsumexp(-1))
    out = outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1)
    return out, torch.cat(log_sums, 2) if wants_log_sum_exp else out


def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, queries, head_size = q.shape
    return q.new_empty(batch, queries, heads, head_size), q.new_empty(batch, heads, queries, dtype=torch.float32)


def launch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Maybe,
    bias: Maybe,
    scale: float,
    causal: bool,
    _: bool,
    lists: Maybe = None,
) -> tuple[Tensor, Tensor]:
    out, log_sum_exp = _allocate(q)
    packed = None
    if key_mask is not None:
        packed = q.new_empty(len(q), kernels.attention_mask_words(k.shape[2]), dtype=torch.int32)
    inputs = aligned(q), aligned(k), aligned(v), contiguous(key_mask), packed, contiguous(bias)
    kernels.attention(*inputs, lists, out, log_sum_exp, scale, causal, _portable_is_forced())
    return out, log_sum_exp


_attention = define_op(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? bias, float scale, bool causal, bool wants_log_sum_exp) "
    "-> (Tensor, Tensor)",
    reference=_reference,
    launch=launch_attention,
    allocate=_allocate,
    dtypes=HALF_TYPES | {torch.float32, torch.bool},
    limit=kernel_limit,
)

"""Flash attention over texts that are packed into one axis, as texts.py finds them. No text reads another's values.

q is [1, heads, tokens, head_size], and k and v are [1, kv_heads, tokens, head_size]. The results are those of flash.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention import flash
from fastpatch.ops.attention.reference import reference
from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op, gradients_of

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor ranges, Tensor tiles"
_TYPES = FLOAT_TYPES | {torch.int32}


def _reference(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    results = []
    for start, length in sorted(set(map(tuple, tiles[:, :2].tolist()))):
        keys, (first, end) = torch.arange(start, start + length, device=q.device), ranges[start : start + length].T
        seen = (first[:, None] <= keys) & (keys < end[:, None])
        text_q, text_k, text_v = (x.narrow(2, start, length) for x in (q, k, v))
        results.append(reference(text_q, text_k, text_v, seen[None], None, None, scale, False, 0, True))
    outputs, log_sums = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(log_sums, 2)


def _launch(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return flash.launch_attention(q, k, v, None, None, None, scale, False, 0, texts=(ranges, tiles))


def _limit(q: Tensor, k: Tensor, v: Tensor, _: Tensor, __: Tensor, scale: float) -> str | None:
    needs_grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return flash.kernel_limit(q, k, v, None, scale, takes_fp32=not needs_grad)


def _backward_reference(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, *rest: Any) -> Gradients:
    _, _, grad, grad_log_sum_exp, scale = rest
    return gradients_of(lambda q, k, v: _reference(q, k, v, ranges, tiles, scale), [q, k, v], (grad, grad_log_sum_exp))


def _launch_backward(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, *rest: Any) -> list[Tensor]:
    return flash.launch_backward(q, k, v, None, None, None, *rest, False, 0, False, texts=(ranges, tiles))


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: Sequence[bool]) -> Gradients:
    return *_backward(*saved, *grads, *settings), None, None


text_attention = define_op(
    "text_attention",
    f"({_OPERANDS}, float scale) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=flash.allocate,
    dtypes=_TYPES,
    gradient=_gradient,
    save=lambda arguments, outputs: (*arguments[:5], *outputs),
    limit=_limit,
    falls_back_by_design=flash.falls_back_by_design,
    is_listed=True,
)
_backward = define_op(
    "text_attention_backward",
    f"({_OPERANDS}, Tensor out, Tensor log_sum_exp, Tensor grad, Tensor grad_log_sum_exp, float scale) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=lambda *arguments: [flash.token_major(x, x.shape[1]) for x in arguments[:3]],
    dtypes=_TYPES,
    limit=lambda q, k, v, *rest: flash.backward_limit(q, k, v, None, rest[-1]),
    falls_back_by_design=flash.falls_back_by_design,
)

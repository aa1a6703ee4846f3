"""Flash attention over texts that are packed into one axis, as texts.py finds them. No text reads another's values.

q is [1, heads, tokens, head_size], and k and v are [1, kv_heads, tokens, head_size]. The results are those of flash.py,
but the second is only for the gradient. For dropout, a text counts as the batch entry whose index is its first token.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention import flash
from fastpatch.ops.attention.reference import reference
from fastpatch.ops.core.dispatch import Gradients, define_op, gradients_of

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor ranges, Tensor tiles, Tensor? seed"
_SETTINGS = "float scale, int dropped_levels"


def _reference(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, seed: Tensor | None, scale: float, levels: int
) -> tuple[Tensor, Tensor]:
    results = []
    for start, length in sorted(set(map(tuple, tiles[:, :2].tolist()))):
        keys, (first, end) = torch.arange(start, start + length, device=q.device), ranges[start : start + length].T
        seen = (first[:, None] <= keys) & (keys < end[:, None])
        text_q, text_k, text_v = (x.narrow(2, start, length) for x in (q, k, v))
        results.append(reference(text_q, text_k, text_v, seen[None], None, seed, scale, False, levels, True, start))
    outputs, log_sums = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(log_sums, 2)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, seed: Tensor | None, scale: float, levels: int
) -> tuple[Tensor, Tensor]:
    return flash.launch_attention(q, k, v, None, None, seed, scale, False, levels, texts=(ranges, tiles))


def _backward_reference(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Gradients:
    ranges, tiles, seed, _, _, grad, *settings = rest
    return gradients_of(lambda q, k, v: _reference(q, k, v, ranges, tiles, seed, *settings)[0], [q, k, v], grad)


def _launch_backward(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, tiles: Tensor, *rest: Any) -> list[Tensor]:
    *tensors, scale, levels = rest
    return flash.launch_backward(
        q, k, v, None, None, *tensors, None, None, scale, False, levels, False, texts=(ranges, tiles)
    )


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: Sequence[bool]) -> Gradients:
    return *_backward(*saved, grads[0], *settings), None, None, None


text_attention = define_op(
    "text_attention",
    f"({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=flash.allocate,
    dtypes=flash.OPERAND_TYPES,
    gradient=_gradient,
    save=lambda arguments, outputs: (*arguments[:6], *outputs),
    limit=lambda q, k, v, _, __, *rest: flash.forward_limit(q, k, v, None, None, *rest),
    falls_back_by_design=flash.falls_back_by_design,
    is_listed=True,
)
_backward = define_op(
    "text_attention_backward",
    f"({_OPERANDS}, Tensor out, Tensor log_sum_exp, Tensor grad, {_SETTINGS}) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=flash.allocate_gradients,
    dtypes=flash.OPERAND_TYPES,
    limit=lambda q, k, v, *rest: flash.backward_limit(q, k, v, None, rest[-2]),
    falls_back_by_design=flash.falls_back_by_design,
)

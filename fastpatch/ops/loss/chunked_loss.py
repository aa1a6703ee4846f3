"""An output projection and its cross-entropy, a chunk of the tokens at a time.

The forward pass computes the gradients too, while it has a chunk's logits, and the backward pass only scales them.
In fp16 they would underflow without the loss scale, so there the backward pass projects again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import gradients_of, is_batching_gradients
from fastpatch.ops.core.operands import tensors_in
from fastpatch.ops.loss.cross_entropy import logit_gradient, scale_gradient, summarize_logits
from fastpatch.ops.loss.ragged_linear import with_aligned_outputs

CHUNK_VALUES = 2**27  # twice as many for a weight that is trained, whose gradient each chunk reads and writes
ALIGNMENT = 128  # tokens; cuBLAS works on whole tiles
_PIECES = 8
_MOST_ROUNDINGS = 8  # of the weight's gradient; over more chunks it is added up in fp32

Finish = Callable[[Tensor], Tensor]  # scales or caps some rows of the logits, or the like


def unchanged(logits: Tensor) -> Tensor:
    return logits


def summed_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, finish: Finish) -> Tensor:
    """`hidden` is [tokens, width], and each target is a row of `weight`. The sum is in fp32 or wider."""
    # The mean over no tokens brings an infinite scale, and zeros times that would be NaN.
    is_early = torch.is_grad_enabled() and hidden.dtype is not torch.float16 and len(hidden) > 0
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, bias, target, finish, is_early)


def _chunks(tokens: int, classes: int, values: int) -> list[slice]:
    """They are about equally long, as a short one would read the whole weight for little."""
    count = max(-(-tokens * classes // values), 1)
    length = max(-(-tokens // (count * ALIGNMENT)), 1) * ALIGNMENT
    return [slice(first, first + length) for first in range(0, max(tokens, 1), length)]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype is left.dtype:
        total.addmm_(left, right, beta=not is_first)
    elif left.is_cuda:  # only cuBLAS writes a wider type than it reads
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=not is_first, out=total)
    else:
        (total.zero_() if is_first else total).add_(left @ right)


def _log_probabilities(projected: Tensor, target: Tensor, scales: Tensor, finish: Finish, overwrites: bool) -> Tensor:
    """Of the targets. If it `overwrites`, their gradient takes the place of `projected`."""
    projected = projected.detach().requires_grad_(overwrites)
    with torch.enable_grad():
        logits = finish(projected)
    (summary,) = summarize_logits(logits, target, False)
    if overwrites and logits is projected:
        logit_gradient.into([projected], logits, target, summary, scales)
    elif overwrites:
        projected.copy_(torch.autograd.grad(logits, projected, logit_gradient(logits, target, summary, scales))[0])
    return summary[2]


def _loss_and_gradients(
    operands: Sequence[Any], finish: Finish, needs: Sequence[bool], scale: Tensor | None = None
) -> tuple[Tensor, list[Any]]:
    """The gradients that it `needs`, of the hidden states, the weight and the bias, are for `scale` times the loss."""
    hidden, weight, bias, target = operands
    classes, wide = len(weight), torch.promote_types(hidden.dtype, torch.float32)
    chunks = _chunks(len(hidden), classes, CHUNK_VALUES << weight.requires_grad)
    summed_in = weight.dtype if len(chunks) <= _MOST_ROUNDINGS else wide
    weight, bias = with_aligned_outputs(weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    grad_hidden = hidden.new_empty(hidden.shape) if needs[0] else None
    grad_weight = weight.new_empty(weight.shape, dtype=summed_in) if needs[1] else None
    grad_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
    scales = (hidden.new_full((), -1, dtype=wide) if scale is None else -scale).expand(len(hidden))
    # The steps of a finish make tensors of their own, so they get a piece of a chunk at a time.
    pieces, picked = 1 if finish is unchanged else _PIECES, []
    for rows in chunks:
        grad = F.linear(hidden[rows], weight, bias)  # It has the logits at first. Its spare columns stay zeros.
        parts: Any = zip(*(x.chunk(pieces) for x in (grad[:, :classes], target[rows], scales[rows])), strict=True)
        picked += [_log_probabilities(x, y, z, finish, any(needs)) for x, y, z in parts]
        if grad_hidden is not None:
            torch.mm(grad, weight, out=grad_hidden[rows])
        if grad_weight is not None:
            _add_product(grad_weight, grad.T, hidden[rows], rows.start == 0)
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=wide)
        del grad, parts
    return -torch.cat(picked).sum(), [grad_hidden, *(x if x is None else x[:classes] for x in (grad_weight, grad_bias))]


def _differentiable_gradients(operands: Sequence[Any], finish: Finish, scale: Tensor) -> list[Tensor | None]:
    """The gradients for create_graph=True, which are computed from all the logits at once."""

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = finish(F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)))
        return F.cross_entropy(logits.to(scale.dtype), operands[3], reduction="sum")

    return gradients_of(loss, operands[:3], scale)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.finish, ctx.is_early = arguments
        needs = [ctx.is_early and need for need in ctx.needs_input_grad[:3]]
        loss, ctx.gradients = _loss_and_gradients(operands, ctx.finish, needs)
        ctx.save_for_backward(*operands)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs, gradients = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.gradients
        ctx.gradients = None  # They are scaled in place, so a second backward pass makes its own.
        with torch.autocast(scale.device.type, enabled=False):
            if torch.is_grad_enabled() or is_batching_gradients():
                gradients = _differentiable_gradients(operands, ctx.finish, scale)
            elif ctx.is_early:
                gradients = gradients or _loss_and_gradients(operands, ctx.finish, needs)[1]
                for gradient in tensors_in(gradients):
                    scale_gradient(gradient, scale)
            else:
                gradients = _loss_and_gradients(operands, ctx.finish, needs, scale)[1]
        return *gradients, None, None, None

"""An output projection and its cross-entropy, a chunk of the vocabulary at a time.

Splitting the vocabulary, not the tokens, gives each row of the weight's gradient from one product, as stock does.
The backward pass projects again, so that it sees the real incoming gradient: fp16's loss scale works as in stock.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, gradients_of
from fastpatch.ops.loss.cross_entropy import logit_gradient, summarize_logits

CHUNK_VALUES = 2**25
ALIGNMENT = 128  # columns; cuBLAS is slower on ragged widths

# (some columns of the logits, which columns) -> the same after scaling, capping and the like
Finish = Callable[[Tensor, slice], Tensor]


def summed_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, finish: Finish) -> Tensor:
    """`hidden` is [tokens, width], and each target is a row of `weight`. The sum is in fp32 or wider."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, bias, target, finish)


def _chunks(tokens: int, classes: int) -> list[slice]:
    width = max(CHUNK_VALUES // max(tokens, 1) // ALIGNMENT, 1) * ALIGNMENT
    return [slice(first, min(first + width, classes)) for first in range(0, classes, width)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: slice) -> Tensor:
    return F.linear(hidden, weight[columns].to(hidden.dtype), None if bias is None else bias[columns].to(hidden.dtype))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cuda and left.dtype in HALF_TYPES:  # only cuBLAS writes a wider type than it reads
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _differentiable_gradients(ctx: Any, scale: Tensor) -> list[Tensor | None]:
    """The gradients for create_graph=True, which are computed from all the logits at once."""
    *operands, target, _ = ctx.saved_tensors

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = ctx.finish(_project(hidden, weight, bias, slice(None)), slice(None))
        return F.cross_entropy(logits.to(scale.dtype), target, reduction="sum")

    return gradients_of(loss, operands, scale)


def _gradients(ctx: Any, scale: Tensor) -> list[Tensor | None]:
    hidden, weight, bias, target, whole = ctx.saved_tensors
    needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    grad_hidden = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
    grad_weight = torch.empty_like(weight) if needs_weight else None
    grad_bias = torch.empty_like(bias) if needs_bias else None
    for columns in _chunks(len(hidden), len(weight)):
        projected = _project(hidden, weight, bias, columns).requires_grad_()
        with torch.enable_grad():
            logits = ctx.finish(projected, columns)
        grad = logit_gradient(logits, target, whole, scale, columns.start)
        if logits is not projected:
            (grad,) = torch.autograd.grad(logits, projected, grad)
        del logits, projected
        if needs_hidden:
            _add_product(grad_hidden, grad, weight[columns].to(grad.dtype))
        if grad_weight is not None:
            grad_weight[columns] = grad.T @ hidden
        if grad_bias is not None:
            grad_bias[columns] = grad.sum(0)
    return [grad_hidden.to(hidden.dtype), grad_weight, grad_bias]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, finish: Finish
    ) -> Tensor:
        summaries = [
            summarize_logits(finish(_project(hidden, weight, bias, columns), columns), target, columns.start)
            for columns in _chunks(len(hidden), len(weight))
        ]
        peaks, sums, picked = torch.stack(summaries, 1)
        peak = peaks.amax(0)
        total = (sums * (peaks - peak).exp()).sum(0)
        ctx.finish = finish
        ctx.save_for_backward(hidden, weight, bias, target, torch.stack([peak, total]))
        return (total.log() + (peak - picked.sum(0))).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(scale.device.type, enabled=False):
            return *(_differentiable_gradients if torch.is_grad_enabled() else _gradients)(ctx, scale), None, None

"""The cross-entropy of logits, [tokens, classes], in two passes that make no copy in fp32.

What the passes write has rows that start on 16 bytes, whatever the number of classes, which cuBLAS's fast kernels need.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op, is_batching_gradients
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened

_ROW_STEP = 64  # values; rows that start on 128 bytes take the fewest transactions
_IGNORED = 2**62


def _new_aligned_rows(like: Tensor) -> Tensor:
    """An empty matrix in which each row, the last one too, has spare memory up to the start of the next."""
    rows, columns = like.shape
    return like.new_empty(rows, columns + -columns % _ROW_STEP)[:, :columns]


def _is_target(logits: Tensor, target: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == target[:, None]


def _summarize_reference(logits: Tensor, target: Tensor, copies: bool) -> list[Tensor]:
    wide, inside = widened(logits), target.clamp(0, logits.shape[1] - 1)
    picked = wide.gather(1, inside[:, None])[:, 0].where(target == inside, 0)
    peak = wide.amax(1).clamp(min=torch.finfo(wide.dtype).min)
    total = (wide - peak[:, None]).exp_().sum(1)
    return [torch.stack([peak, total, picked - peak - total.log()]), *([logits.clone()] if copies else [])]


def _allocate_summary(logits: Tensor, target: Tensor, copies: bool) -> list[Tensor]:
    summary = logits.new_empty(3, len(logits), dtype=torch.float32)
    return [summary, *([_new_aligned_rows(logits)] if copies else [])]


def _launch_summarize(logits: Tensor, target: Tensor, copies: bool) -> list[Tensor]:
    results = _allocate_summary(logits, target, copies)
    kernels.summarize_logits(with_dense_rows(logits), target.contiguous(), *[*results, None][:2])
    return results


def _gradient_reference(logits: Tensor, target: Tensor, summary: Tensor, scales: Tensor) -> Tensor:
    softmax = (widened(logits) - summary[0, :, None]).exp_().div_(summary[1, :, None])
    return softmax.neg_().add_(_is_target(logits, target)).mul_(scales[:, None]).to(logits.dtype)


def _allocate_gradient(logits: Tensor, *_: object) -> Tensor:
    return _new_aligned_rows(logits)


def _launch_gradient(
    logits: Tensor, target: Tensor, summary: Tensor, scales: Tensor, outputs: Sequence[Tensor] = ()
) -> Tensor:
    grad = outputs[0] if outputs else _allocate_gradient(logits)
    kernels.logit_gradient(with_dense_rows(logits), target.contiguous(), summary.contiguous(), scales, grad)
    return grad


def _scale_reference(grad: Tensor, scale: Tensor) -> None:
    grad.mul_(scale[None])  # torch would round a scale without an axis to the gradient's dtype


# Gives [3, tokens]: the peak, the sum of exp(logit - peak), and the target's log-probability. If it `copies`, it gives
# the logits again too. Not a log-sum-exp: rounding the peak and the sum into one number blurs the gradients of large
# logits.
summarize_logits = define_op(
    "summarize_logits",
    "(Tensor logits, Tensor target, bool copies) -> Tensor[]",
    reference=_summarize_reference,
    launch=_launch_summarize,
    allocate=_allocate_summary,
    dtypes=FLOAT_TYPES | {torch.int64},
)
# Of the targets' log-probabilities, whose own gradients are the `scales`, in fp32. It may go `into` logits whose
# rows start on 16 bytes, and have room to end on them.
logit_gradient: Any = define_op(
    "logit_gradient",
    "(Tensor logits, Tensor target, Tensor summary, Tensor scales) -> Tensor",
    reference=_gradient_reference,
    launch=_launch_gradient,
    allocate=_allocate_gradient,
    dtypes=FLOAT_TYPES | {torch.int64},
)
# In place, by one value in fp32. torch's kernel for two dtypes takes three times as long.
scale_gradient = define_op(
    "scale_gradient",
    "(Tensor(a!) grad, Tensor scale) -> ()",
    reference=_scale_reference,
    launch=lambda grad, scale: kernels.scale_gradient(grad, scale),
    allocate=lambda *_: None,
    limit=lambda grad, _: None if grad.is_contiguous() and grad.nbytes % 16 == 0 else "this layout",
    falls_back_by_design=lambda *_: True,
)


class _LogProbabilities(torch.autograd.Function):
    """It keeps a copy of the logits, as the caller may change its own. That is an output, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        summary, copy = summarize_logits(logits, target, True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(copy, target, summary)
        return summary[2], copy

    @staticmethod
    def backward(ctx: Any, scales: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, None]:
        logits, target, summary = ctx.saved_tensors
        if scales is None:
            return grad_copy, None
        if torch.is_grad_enabled() or is_batching_gradients():
            slopes = _is_target(logits, target).to(scales.dtype) - widened(logits).softmax(1)
            grad = (slopes * scales[:, None]).to(logits.dtype)
        else:
            grad = logit_gradient(logits, target, summary, scales)
        return grad if grad_copy is None else grad + grad_copy, None


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """As torch's for one class a token, but in fp32 or wider."""
    picked, _ = _LogProbabilities.apply(logits, target)
    # The one column stands for every class, so a target that is out of range fails as it does in torch.
    column = (target // logits.shape[1]).masked_fill_(target == ignore_index, _IGNORED)
    return F.nll_loss(picked[:, None], column, ignore_index=_IGNORED, reduction=reduction)

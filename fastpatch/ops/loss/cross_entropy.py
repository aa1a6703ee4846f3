"""The cross-entropy's two passes over some columns of the logits, [tokens, columns], which start at `first`."""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.library import kernels


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _summarize_reference(logits: Tensor, target: Tensor, first: int) -> Tensor:
    logits, column = _widened(logits), target - first
    inside = column.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, inside[:, None])[:, 0].where(column == inside, 0)
    peak = logits.amax(1).clamp(min=torch.finfo(logits.dtype).min)
    return torch.stack([peak, (logits - peak[:, None]).exp_().sum(1), picked])


def _allocate_summary(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(3, len(logits), dtype=torch.float32)


def _launch_summarize(logits: Tensor, target: Tensor, first: int) -> Tensor:
    summary = _allocate_summary(logits)
    kernels.summarize_logits(logits.contiguous(), target.contiguous(), summary, first)
    return summary


def _gradient_reference(logits: Tensor, target: Tensor, whole: Tensor, scale: Tensor, first: int) -> Tensor:
    is_target = torch.arange(first, first + logits.shape[1], device=logits.device) == target[:, None]
    softmax = (_widened(logits) - whole[0, :, None]).exp_().div_(whole[1, :, None])
    return softmax.add_(is_target, alpha=-1).mul_(scale).to(logits.dtype)


def _allocate_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _launch_gradient(logits: Tensor, target: Tensor, whole: Tensor, scale: Tensor, first: int) -> Tensor:
    grad = _allocate_gradient(logits)
    kernels.logit_gradient(logits.contiguous(), target.contiguous(), whole.contiguous(), scale, grad, first)
    return grad


# Gives [3, tokens]: the peak, the sum of exp(logit - peak), and the target's logit, or 0 if it is not among these.
# Not a log-sum-exp: rounding the peak and the sum into one number blurs the gradients of large logits.
summarize_logits = define_op(
    "summarize_logits",
    "(Tensor logits, Tensor target, int first) -> Tensor",
    reference=_summarize_reference,
    launch=_launch_summarize,
    allocate=_allocate_summary,
    dtypes=FLOAT_TYPES | {torch.int64},
)
# `whole` is [2, tokens], the peak and the sum over all columns. It and `scale`, the loss's gradient, are in fp32.
logit_gradient = define_op(
    "logit_gradient",
    "(Tensor logits, Tensor target, Tensor whole, Tensor scale, int first) -> Tensor",
    reference=_gradient_reference,
    launch=_launch_gradient,
    allocate=_allocate_gradient,
    dtypes=FLOAT_TYPES | {torch.int64},
)

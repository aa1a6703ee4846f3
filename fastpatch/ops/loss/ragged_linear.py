"""An output layer whose vocabulary is no multiple of 8. On such a size, cuBLAS takes three times as long."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP = 8


def is_ragged(weight: Tensor) -> bool:
    return len(weight) % _STEP > 0


def with_aligned_outputs(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The layer with as many more outputs, all zeros, as it takes. An aligned layer is not copied."""
    if not (spare := -len(weight) % _STEP):
        return weight, bias
    return F.pad(weight, (0, 0, 0, spare)), None if bias is None else F.pad(bias, (0, spare))


class _RaggedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        padded = F.linear(x, *with_aligned_outputs(weight, bias))
        return padded[..., : len(weight)].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The last few outputs get products of their own. The rows of our cross-entropy's gradient need no copy."""
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad, rows, spare = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1]), -len(weight) % _STEP
        if grad.stride(0) % _STEP:
            grad = F.pad(grad, (0, spare))[:, : len(weight)]
        edge = len(weight) + spare - _STEP
        most, rest = grad[:, :edge], grad[:, edge:]
        return (
            torch.addmm(rest @ weight[edge:], most, weight[:edge]).view(x.shape) if needs[0] else None,
            torch.cat([most.T @ rows, rest.T @ rows]) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


def ragged_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, for a weight that `is_ragged` and operands of one dtype."""
    return _RaggedLinear.apply(x, weight, bias)

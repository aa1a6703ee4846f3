"""A linear layer on activation(gate) * up.

The backward pass recomputes that product, which saves a third of the activations that an MLP keeps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation import gated_activation


class _GatedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up, weight)
        product = gated_activation.gated_activation(gate, up, activation)
        return F.linear(product, weight.to(gate.dtype), None if bias is None else bias.to(gate.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        *grad_halves, product = gated_activation.backward(grad @ weight.to(grad.dtype), gate, up, ctx.activation, True)
        rows = grad.reshape(-1, len(weight))
        grad_weight = rows.T @ product.reshape(-1, weight.shape[1])
        return *grad_halves, grad_weight, rows.sum(0) if ctx.needs_input_grad[3] else None, None


def gated_projection(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    """The weight and bias are cast to the gate's dtype, as under autocast."""
    return _GatedProjection.apply(gate, up, weight, bias, activation)

"""A whole block of experts: each token's weighted sum of down(gate(up(token))) over the experts that it chose."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.experts.groups import sort_slots
from fastpatch.ops.experts.products import gated_grouped_linear, grouped_linear
from fastpatch.ops.experts.weighted_gate import weighted, weighted_gate


class ExpertWeights(NamedTuple):
    """All have one dtype, and the layouts of `grouped_linear`."""

    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    transposed: bool


def expert_block(
    x: Tensor, index: Tensor, weights: Tensor, experts: ExpertWeights, gate: int | Callable[[Tensor], Tensor]
) -> Tensor:
    """`x` is [tokens, width], in the experts' dtype. `index` and its `weights` are [tokens, slots of a token].

    `gate` is any function of rows, or the code of an activation: activation(first half) * second half.
    """
    up, up_bias, down, down_bias, transposed = experts
    order, starts = sort_slots(index, up.shape[0])
    operands = x, up, order, starts, up_bias
    if callable(gate):
        hidden = weighted(gate(grouped_linear(*operands, True, transposed)), weights, order).to(x.dtype)
    elif needs_gradient(x, up, up_bias, weights):
        hidden = weighted_gate(grouped_linear(*operands, True, transposed), weights, order, gate)
    else:
        hidden = gated_grouped_linear(*operands, weights, transposed, gate)
    out = grouped_linear(hidden, down, order, starts, None, False, transposed)
    if down_bias is None:
        return out
    # The routing weights went in before the product, so the biases still need theirs.
    shares = (index[..., None] == torch.arange(up.shape[0], device=x.device)) * weights[..., None]
    return torch.addmm(out, shares.sum(1).to(x.dtype), down_bias).to(x.dtype)

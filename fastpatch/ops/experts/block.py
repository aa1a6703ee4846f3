"""A whole block of experts: each token's weighted sum of down(gate(up(token))) over the experts that it chose."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.experts.groups import sort_slots
from fastpatch.ops.experts.packed_products import packed_grouped_linear
from fastpatch.ops.experts.products import gated_grouped_linear, grouped_linear
from fastpatch.ops.experts.weighted_gate import weighted, weighted_gate
from fastpatch.ops.linear.experts import Gate
from fastpatch.ops.linear.weights import Packed


class ExpertWeights(NamedTuple):
    """The two weights are both plain, with the dtype of their biases, or both `Packed`."""

    up: Any
    up_bias: Tensor | None
    down: Any
    down_bias: Tensor | None
    transposed: bool


# A function of rows, a Gate for packed experts, or the code of an activation: activation(first half) * second half.
AnyGate = Callable[[Tensor], Tensor] | int | Gate


def _with_down_bias(out: Tensor, index: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """The routing weights went in before the product, so the biases still need theirs."""
    if bias is None:
        return out
    shares = (index[..., None] == torch.arange(bias.shape[0], device=out.device)) * weights[..., None]
    return torch.addmm(out.to(bias.dtype), shares.sum(1).to(bias.dtype), bias).to(out.dtype)


def _packed_block(x: Tensor, index: Tensor, weights: Tensor, experts: ExpertWeights, gate: AnyGate) -> Tensor:
    up, up_bias, down, down_bias, _ = experts
    order, starts = sort_slots(index, len(up))
    gate = Gate(activation=gate) if isinstance(gate, int) else gate
    is_trained = needs_gradient(x, weights, up_bias, down_bias)
    if isinstance(gate, Gate) and gate.suits(up, False) and not is_trained:
        hidden = packed_grouped_linear(x, up, order, starts, True, up_bias, gate=gate)
    else:
        product = packed_grouped_linear(x, up, order, starts, True, up_bias)
        hidden = (gate.reference(product.float()) if isinstance(gate, Gate) else gate(product)).to(x.dtype)
    if not (is_trained or needs_gradient(hidden)):
        return packed_grouped_linear(hidden, down, order, starts, False, down_bias, weights)
    out = packed_grouped_linear(weighted(hidden, weights, order).to(x.dtype), down, order, starts, False)
    return _with_down_bias(out, index, weights, down_bias)


def expert_block(x: Tensor, index: Tensor, weights: Tensor, experts: ExpertWeights, gate: AnyGate) -> Tensor:
    """`x` is [tokens, width], in the experts' dtype. `index` and its `weights` are [tokens, slots of a token]."""
    up, up_bias, down, down_bias, transposed = experts
    if isinstance(up, Packed):
        return _packed_block(x, index, weights, experts, gate)
    order, starts = sort_slots(index, up.shape[0])
    operands = x, up, order, starts, up_bias
    if callable(gate):
        hidden = weighted(gate(grouped_linear(*operands, True, transposed)), weights, order).to(x.dtype)
    elif needs_gradient(x, up, up_bias, weights):
        hidden = weighted_gate(grouped_linear(*operands, True, transposed), weights, order, gate)
    else:
        hidden = gated_grouped_linear(*operands, weights, transposed, gate)
    out = grouped_linear(hidden, down, order, starts, None, False, transposed)
    return _with_down_bias(out, index, weights, down_bias)

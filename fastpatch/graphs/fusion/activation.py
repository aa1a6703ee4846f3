"""An activation, alone or as a gate, joins the linear layers before it."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import made_by
from fastpatch.ops.activation import activations
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear import matvec


def _activation(launches: Launches, gate: Tensor, up: Tensor | None, activation: int) -> Tensor | None:
    epilogue, views = (matvec.ACTIVATE, [gate]) if up is None else (matvec.GATE, [gate, up])
    return launches.add_epilogue(epilogue, views, [], activation=activation)


def _gelu(launches: Launches, x: Tensor, approximate: str = "none") -> Tensor | None:
    return _activation(launches, x, None, activations.GELU if approximate == "none" else activations.GELU_TANH)


def _gate(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
    """`silu(gate) * up`, where the model spells it out."""
    if not isinstance(b, Tensor) or a.shape != b.shape:
        return None
    for activated, up in (a, b), (b, a):
        step = made_by(launches.pending.operand(activated), torch.ops.aten.silu.default)
        if step and isinstance(gate := step.args[0], Tensor) and gate.shape == up.shape:
            return _activation(launches, gate, up, activations.SILU)
    return None


KIND = "mlp"
PATTERNS: Rules = {torch.ops.aten.mul.Tensor: _gate}
RULES: Rules = {
    gated_activation: _activation,
    torch.ops.aten.relu.default: lambda launches, x: _activation(launches, x, None, activations.RELU),
    torch.ops.aten.gelu.default: _gelu,
}

"""An activation, alone or as a gate, joins the linear layers before it."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion import pointwise
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import made_by
from fastpatch.ops.activation import activations
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.ops.linear import matvec

aten = torch.ops.aten


def _as_epilogue(launches: Launches, out: Tensor, x: Tensor, _: None, activation: int) -> bool:
    return launches.add_epilogue(matvec.ACTIVATE, [x], [], out, activation=activation) is not None


def _activation(launches: Launches, gate: Tensor, up: Tensor | None, activation: int) -> Tensor | None:
    if up is not None:
        return launches.add_epilogue(matvec.GATE, [gate, up], [], activation=activation)
    if not (is_plain_float(gate) and gate.numel() and pointwise.is_row_major(gate)):
        return None
    return launches.hold(gate, gate.dtype, gated_activation, gate, None, activation, join=_as_epilogue)


def _gelu(launches: Launches, x: Tensor, approximate: str = "none") -> Tensor | None:
    return _activation(launches, x, None, activations.GELU if approximate == "none" else activations.GELU_TANH)


def _silu(launches: Launches, x: Tensor) -> Tensor | None:
    """A small one is left pending with the other pointwise operators."""
    is_pointwise = x.numel() <= pointwise.MOST_ELEMENTS and launches.rulebook.allows("activation")
    return None if is_pointwise else _activation(launches, x, None, activations.SILU)


def _gate(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
    """`activation(gate) * up`."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return None
    for activated, up in (a, b), (b, a):
        step = made_by(launches.pending.operand(activated), aten.silu.default, gated_activation)
        if not (step and isinstance(gate := step.args[0], Tensor) and gate.shape == up.shape):
            continue
        # The op has the epilogue's bits, so it does not matter which other layers happen to share the launch.
        is_projected = (
            step.func is aten.silu.default and launches.matvec and launches.awaits(gate) and launches.awaits(up)
        )
        if (step.join or is_projected) and pointwise.is_row_major(up):
            return launches.dispatch(gated_activation, gate, up, step.args[2] if step.join else activations.SILU)
    return None


KIND = "mlp"
PAIRS: Rules = {aten.mul.Tensor: _gate}
RULES: Rules = {
    gated_activation: _activation,
    aten.relu.default: lambda launches, x: _activation(launches, x, None, activations.RELU),
    aten.gelu.default: _gelu,
    aten.silu.default: _silu,
}

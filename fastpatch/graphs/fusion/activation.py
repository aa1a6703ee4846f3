"""An activation, alone or as a gate, joins the linear layers before it."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.ops.activation import activations
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear import matvec


def _activation(launches: Launches, gate: Tensor, up: Tensor | None, activation: int) -> Tensor | None:
    epilogue, views = (matvec.ACTIVATE, [gate]) if up is None else (matvec.GATE, [gate, up])
    return launches.add_epilogue(epilogue, views, [], activation=activation)


RULES: Rules = {
    gated_activation: _activation,
    torch.ops.aten.relu.default: lambda launches, x: _activation(launches, x, None, activations.RELU),
    torch.ops.aten.gelu.default: lambda launches, x: _activation(launches, x, None, activations.GELU),
}

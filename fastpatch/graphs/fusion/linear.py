"""A linear layer on a few rows opens a launch, or joins one that has the same input."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules, is_all_of
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec


def _linear(launches: Launches, bias: Tensor | None, x: Tensor, transposed: Tensor) -> Tensor | None:
    weight = transposed.t()
    if not (
        x.is_floating_point()
        and x.dim() == weight.dim() == 2
        and x.shape[1] == weight.shape[1]
        and matvec.takes(x, weight, bias)
        and launches.is_weight(weight)
        and (bias is None or (bias.shape == weight.shape[:1] and launches.is_weight(bias)))
    ):
        return None
    launch = launches.open
    has_room = launch and not launch.epilogue and len(launch.layers) < matvec.MOST_LAYERS
    if not (launch and has_room and is_all_of(x, launch.norm.out if launch.norm else launch.x)):
        launches.send()
        launch = launches.open = Matvec(x)
    out = launches.unwritten(x, (len(x), len(weight)))
    launch.layers.append(Layer(weight, bias, out.view(out.shape)))
    return out


RULES: Rules = {
    torch.ops.aten.mm.default: lambda launches, x, transposed: _linear(launches, None, x, transposed),
    torch.ops.aten.addmm.default: _linear,
}

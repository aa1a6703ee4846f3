"""A linear layer on a few rows opens a launch, or joins one that has the same input. So do its bias and a factor."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules, is_all_of
from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.linear import matvec, weights
from fastpatch.ops.linear.matvec import Layer, Matvec, Scaling
from fastpatch.ops.linear.weights import Weight
from fastpatch.programs import recorder

aten = torch.ops.aten


def is_same(x: Any, matrix: Tensor) -> bool:
    """Whether `x` is a contiguous `matrix` in any shape."""
    if not (isinstance(x, Tensor) and x.is_contiguous() and matrix.is_contiguous()):
        return False
    return (x.data_ptr(), x.numel(), x.dtype) == (matrix.data_ptr(), matrix.numel(), matrix.dtype)


def _is_bias(launches: Launches, x: Tensor, weight: Weight, bias: Any) -> bool:
    return launches.is_weight(bias) and bias.shape == (len(weight),) and matvec.takes(x, bias)


def takes_layer(launches: Launches, x: Tensor, weight: Weight, bias: Tensor | None) -> bool:
    return (
        x.is_floating_point()
        and matvec.takes_weight(x, weight)
        and launches.is_weight(weights.data_of(weight))
        and (bias is None or _is_bias(launches, x, weight, bias))
    )


def add_layer(launches: Launches, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    """`x` may be pending, and have any number of axes."""
    if not takes_layer(launches, x, weight, bias):
        return None
    launches.write([x])
    launch, rows = launches.matvec, x.view(-1, x.shape[-1])
    if not (launch and launch.has_room_for(weight) and is_all_of(rows, launch.input)):
        launches.send()
        launch = launches.open = Matvec(rows)
    out = launches.unwritten(x, (*x.shape[:-1], len(weight)))
    launch.layers.append(Layer(weight, bias, out.view(len(rows), -1)))
    return out


def _multiply(x: Tensor, weight: Weight, out: Tensor) -> None:
    if isinstance(weight, Tensor) and not matvec.takes_weight(x, weight):
        torch.mm(x, weight.t(), out=out)
    else:
        recorder.launch(Matvec.run, Matvec(x, layers=[Layer(weight, None, out)]))


def withdraw(launches: Launches, launch: Matvec) -> bool:
    """Makes the output of the last layer pending, as only a launch of its own will write it. Says if it could."""
    layer, readers = launch.layers[-1], launches.pending.steps.values()
    if launch.epilogue or layer.bias is not None or layer.last is not layer.out:
        return False
    if any(storage_of(layer.out) in step.reads for step in readers):
        return False
    launches.pending.put_off(layer.out, aten.linear.default, launch.input, layer.weight, into=_multiply)
    return True


def _add_bias(launches: Launches, y: Tensor, bias: Any, *, in_place: bool) -> Tensor | None:
    launch = launches.matvec
    if not (launch and launch.layers and not launch.epilogue):
        return None
    layer = launch.layers[-1]
    if not (is_same(y, layer.out) and y.shape[-1] == len(layer.weight) and layer.last is layer.out):
        return None
    if layer.bias is not None or not _is_bias(launches, launch.x, layer.weight, bias):
        return None
    if not in_place:
        if not withdraw(launches, launch):
            return None
        y = launches.unwritten(y, y.shape)
    layer.bias, layer.out = bias, y.view(layer.out.shape)
    return y


def _scale(launches: Launches, y: Tensor, factor: Any) -> Tensor | None:
    launch = launches.matvec
    if not launch or launch.epilogue or type(factor) not in (int, float):
        return None
    for layer in launch.layers:
        if not layer.scaling and is_same(y, layer.last):
            out = launches.unwritten(y, y.shape)
            layer.scaling = Scaling(factor, out.view(layer.out.shape))
            return out
    return None


KIND = "mlp"
RULES: Rules = {
    aten.mm.default: lambda launches, x, transposed: add_layer(launches, x, transposed.t(), None),
    aten.addmm.default: lambda launches, bias, x, transposed: add_layer(launches, x, transposed.t(), bias),
    aten.add.Tensor: lambda launches, y, bias: _add_bias(launches, y, bias, in_place=False),
    aten.add_.Tensor: lambda launches, y, bias: _add_bias(launches, y, bias, in_place=True),
    aten.mul.Tensor: _scale,
}

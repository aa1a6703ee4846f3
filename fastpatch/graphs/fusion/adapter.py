"""LoRA joins the layer that it adapts: `y + x @ down.T @ up.T * scale`, with any casts in between.

Its two products are put off until the add shows what they are for. If none does, they run by themselves.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.linear import is_same, withdraw
from fastpatch.graphs.fusion.pointwise import common_dtype
from fastpatch.graphs.fusion.steps import View, is_plain_cast, made_by, uncast
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Adapter, Layer, Matvec

aten = torch.ops.aten


def _adaptable(launch: Matvec | None) -> Layer | None:
    layer = launch.layers[-1] if launch and launch.layers and not launch.epilogue else None
    return layer if layer and layer.last is layer.out else None


def _factors(x: Any) -> tuple[Any, Any] | None:
    """The input and the [outputs, inputs] weight of a product that was put off."""
    if step := made_by(uncast(x), aten.linear.default):
        return uncast(step.args[0]), uncast(step.args[1])
    return None


def _product(launches: Launches, x: Tensor, transposed: Tensor) -> Tensor | None:
    launch, operand, weight = launches.matvec, launches.pending.operand, transposed.t()
    if not (launch and (layer := _adaptable(launch)) and launches.is_weight(uncast(operand(weight)))):
        return None
    if x.dtype is not weight.dtype or x.shape[1] != weight.shape[1] or min(weight.shape) > matvec.MOST_RANK:
        return None
    source = uncast(operand(x))
    if is_same(source, launch.input):  # it may be `down`, but if it can be one more layer, it is that for now
        is_layer = is_same(x, launch.input) and not isinstance(operand(weight), View) and launch.has_room_for(weight)
        if is_layer or len(weight) > matvec.MOST_RANK:
            return None
    elif is_same(x, layer.out):  # it may be `up`, after such a layer
        if len(launch.layers) < 2 or len(launch.layers[-2].weight) != len(weight) or not withdraw(launches, launch):
            return None
        launch.layers.pop()
    elif not _factors(source):
        return None
    out = launches.pending.allocate((len(x), len(weight)), x.dtype, x.device)
    return launches.pending.put_off(out, aten.linear.default, x, weight, into=_multiply)


def _multiply(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.t(), out=out)


def _adapt(launches: Launches, y: Any, change: Any, shape: Any, dtype: torch.dtype) -> Tensor | None:
    """The result of `y + change`, in this shape and dtype."""
    launch = launches.matvec
    if not (launch and (layer := _adaptable(launch)) and dtype is layer.out.dtype and is_same(uncast(y), layer.out)):
        return None
    if not isinstance(change, View) or y.shape != change.shape:
        return None
    scale = 1.0
    if (scaled := made_by(uncast(change), aten.mul.Tensor)) and type(scaled.args[1]) in (int, float):
        change, scale = scaled.args
    hidden, up = _factors(change) or (None, None)
    x, down = _factors(hidden) or (None, None)
    if (
        down is None
        or up is None
        or not (is_same(x, launch.input) and launches.is_weight(down) and launches.is_weight(up))
    ):
        return None
    if not matvec.takes_adapter(launch.x, layer.weight, down, up):
        return None
    out = launches.unwritten(layer.out, shape)
    layer.adapter = Adapter(down, up, scale, out.view(layer.out.shape))
    return out


def _add(launches: Launches, y: Tensor, change: Any) -> Tensor | None:
    operand = launches.pending.operand
    return _adapt(launches, operand(y), operand(change), y.shape, common_dtype(y, change))


def _cast(launches: Launches, x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    """With fp32 adapters, the sum is rounded to the layer's dtype afterwards."""
    total = made_by(launches.pending.operand(x), aten.add.Tensor)
    if not (total and dtype and x.is_floating_point() and is_plain_cast(x, **options)):
        return None
    return _adapt(launches, total.args[0], total.args[1], x.shape, dtype)


KIND = "mlp"
PATTERNS: Rules = {aten.mm.default: _product, aten.add.Tensor: _add, aten._to_copy.default: _cast}

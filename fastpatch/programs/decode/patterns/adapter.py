"""LoRA joins the layer that it adapts: `y + x @ down.T @ up.T * scale`, with any casts in between."""

from typing import Any

from torch import Tensor

from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Adapter
from fastpatch.programs.decode.matvecs import linear_of
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import is_reshape_of

KIND = "mlp"


def _factors(trace: Trace, y: Any) -> tuple[Any, Any]:
    """The input and the [outputs, inputs] weight of which `y` is the bare product, or else None for both."""
    y, x, weight = trace.uncast(y), None, None
    if product := trace.made_by(y, aten.mm.default):
        x, weight = product.args[0], trace.uncast(product.args[1].t())
    elif (linear := linear_of(trace, y)) and linear.layer.bias is None and not linear.layer.adapter:
        x, weight = (linear.x, linear.layer.weight) if trace.is_repeatable(linear.node) else (None, None)
    return (x, weight) if trace.run.is_weight(weight) else (None, None)


def _adapt(trace: Trace, node: Node, y: Any, change: Any) -> None:
    """`node` gives their sum."""
    linear = linear_of(trace, trace.uncast(y))
    if not (linear and isinstance(change, Tensor) and y.shape == change.shape) or linear.layer.adapter:
        return
    scale, out = 1.0, linear.layer.out
    if (scaled := trace.made_by(trace.uncast(change), aten.mul.Tensor)) and type(scaled.args[1]) in (int, float):
        change, scale = scaled.args
    hidden, up = _factors(trace, change)
    x, down = _factors(trace, hidden)
    if down is None or node.result.dtype is not out.dtype or not node.result.is_contiguous():
        return
    shares_input = any(is_reshape_of(source, linear.x) for source in trace.casts_of(x))
    if (
        shares_input
        and trace.is_repeatable(linear.node)
        and matvec.takes_adapter(linear.x, linear.layer.weight, down, up)
    ):
        linear.extend(trace, node, adapter=Adapter(down, up, scale, node.result.view(out.shape)))


def apply(trace: Trace) -> None:
    """With fp32 adapters, the sum is rounded to the layer's dtype afterwards."""
    for node in trace.calls_of(aten.add.Tensor, aten._to_copy.default):
        if total := node if node.function is aten.add.Tensor else trace.made_by(node.args[0], aten.add.Tensor):
            _adapt(trace, node, *total.args)

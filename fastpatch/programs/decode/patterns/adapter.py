"""Finds LoRA: `y + x @ down.T @ up.T * scale`, with any casts in between.

It joins a matrix-vector launch of the layer that it adapts. After any other product, it becomes a call of our op.
"""

from typing import Any

from torch import Tensor

from fastpatch.ops.linear import matvec, row_adapters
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


def _join_layer(trace: Trace, node: Node, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> bool:
    linear = linear_of(trace, trace.uncast(y))
    if not linear or linear.layer.adapter:
        return False
    out, shares_input = linear.layer.out, any(is_reshape_of(source, linear.x) for source in trace.casts_of(x))
    if not (shares_input and node.result.dtype is out.dtype and trace.is_repeatable(linear.node)):
        return False
    if fits := matvec.takes_adapter(linear.x, linear.layer.weight, down, up):
        linear.extend(trace, node, adapter=Adapter(down, up, scale, node.result.view(out.shape)))
    return fits


def _as_op(trace: Trace, node: Node, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> None:
    """Of the casts of `y` and of `x`, it reads the earliest that have the result's dtype."""
    ys, xs = ([cast for cast in trace.casts_of(t) if cast.dtype is node.result.dtype] for t in (y, x))
    if not (ys and xs and ys[-1].is_contiguous() and y.shape[-1] == len(up) and len(down) == up.shape[1]):
        return
    args = ys[-1].view(-1, len(up)), xs[-1], None, down, up, None, 0, 0, float(scale)
    if len(args[0]) == len(x) and not row_adapters.limit(*args):
        trace.replace([node], Node(row_adapters.adapt, args, [node.result.view(args[0].shape)]))


def _adapt(trace: Trace, node: Node, fewest_rows: int, y: Any, change: Any) -> None:
    """`node` gives their sum."""
    if not (isinstance(y, Tensor) and isinstance(change, Tensor) and y.shape == change.shape):
        return
    scale = 1.0
    if (scaled := trace.made_by(trace.uncast(change), aten.mul.Tensor)) and type(scaled.args[1]) in (int, float):
        change, scale = scaled.args
    hidden, up = _factors(trace, change)
    x, down = _factors(trace, hidden)
    if down is None or len(x) < fewest_rows or not node.result.is_contiguous():
        return
    if not _join_layer(trace, node, y, x, down, up, scale):
        _as_op(trace, node, y, x, down, up, scale)


def apply(trace: Trace, fewest_rows: int = 0) -> None:
    """With fp32 adapters, the sum is rounded to the layer's dtype afterwards."""
    for node in trace.calls_of(aten.add.Tensor, aten._to_copy.default):
        if total := node if node.function is aten.add.Tensor else trace.made_by(node.args[0], aten.add.Tensor):
            _adapt(trace, node, fewest_rows, *total.args)

"""A constant factor on a linear layer's result joins the layer."""

from fastpatch.ops.linear.matvec import Scaling
from fastpatch.programs.decode.matvecs import linear_of
from fastpatch.programs.decode.trace import Trace, aten

KIND = "mlp"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.mul.Tensor):
        y, factor = node.args
        if type(factor) in (int, float) and (linear := linear_of(trace, y)) and not linear.layer.scaling:
            linear.extend(trace, node, scaling=Scaling(factor, node.result.view(linear.layer.out.shape)))

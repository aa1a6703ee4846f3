"""A bias that is added to a linear layer's product joins the layer, as quantised layers spell it so."""

from fastpatch.programs.decode.matvecs import linear_of, replace_with_layer
from fastpatch.programs.decode.trace import Trace, aten

KIND = "mlp"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.add.Tensor):
        y, bias = node.args
        linear = linear_of(trace, y) if trace.run.is_weight(bias) else None
        if not linear or linear.layer.bias is not None or y.shape[-1:] != (len(linear.layer.weight),):
            continue
        if trace.is_read_only_by(y, node):
            replace_with_layer(trace, [linear.node, node], linear.x, linear.layer.weight, bias)

"""Many models make their rotary angles with a product over an axis of one, which is a pointwise operator."""

from fastpatch.programs.decode.pointwise_shapes import result_of
from fastpatch.programs.decode.trace import Node, Trace, aten, fits_a_program

KIND = "activation"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.bmm.default):
        if node.args[0].shape[2] == 1 and fits_a_program(node.result) and result_of(aten.mul.Tensor, node.args, {}):
            trace.replace([node], Node(aten.mul.Tensor, node.args, node.results, is_pointwise=True))

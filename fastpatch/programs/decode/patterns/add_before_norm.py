"""`norm(a + b)` becomes one op, for more rows than a launch of linear layers takes."""

from fastpatch.ops.linear import matvec
from fastpatch.ops.norm.norm_kernel import ADD_BEFORE, NormCall, add_then_norm, norm
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import are_alike

KIND = "residual"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(norm):
        call = NormCall(*node.args)
        add = trace.made_by(call.x, aten.add.Tensor, until=node)
        if add and call.can_follow_an_add and are_alike(call.x, *add.args) and not matvec.takes(call.x):
            fused = call._replace(x=add.args[0], other=add.args[1], fusion=ADD_BEFORE)
            if add not in map(trace.maker_of, (call.weight, call.bias)):
                trace.replace([add, node], Node(add_then_norm, fused, (node.result, add.result)))

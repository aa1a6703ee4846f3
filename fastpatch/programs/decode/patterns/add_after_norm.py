"""`residual + norm(x)`, which closes a sublayer of Gemma's, becomes one op."""

from fastpatch.ops.norm.norm_kernel import ADD_AFTER, NormCall, norm, norm_then_add
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import are_alike

KIND = "residual"


def apply(trace: Trace) -> None:
    for maker in trace.calls_of(norm):
        call = NormCall(*maker.args)
        if not call.can_precede_a_step or len(trace.readers_of(maker.result)) != 1:
            continue
        for add, normed, residual in trace.partners_of(maker.result, aten.add.Tensor):
            if are_alike(call.x, normed, residual) and trace.is_repeatable(maker, until=add):
                trace.replace([add], Node(norm_then_add, call._replace(other=residual, fusion=ADD_AFTER), add.results))

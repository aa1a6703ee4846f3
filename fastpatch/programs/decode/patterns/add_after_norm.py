"""`residual + norm(x)`, which closes a sublayer of Gemma's, becomes one op."""

from typing import Any

from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, NormCall, norm, norm_then_add
from fastpatch.programs.decode.trace import Node, Trace, aten

KIND = "residual"


def are_alike(*tensors: Any) -> bool:
    """Whether they are contiguous tensors that a norm's kernel could add."""
    are_plain = all(is_plain_float(x) and x.is_contiguous() for x in tensors)
    return are_plain and len({(x.shape, x.dtype) for x in tensors}) == 1


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.add.Tensor):
        for normed, residual in node.args, node.args[::-1]:
            if (maker := trace.made_by(normed, norm, until=node)) and trace.readers_of(normed) == [node]:
                call = NormCall(*maker.args)
                if call.can_precede_a_step and are_alike(call.x, normed, residual):
                    fused = call._replace(other=residual, fusion=ADD_AFTER)
                    if trace.replace([node], Node(norm_then_add, fused, node.results)):
                        break

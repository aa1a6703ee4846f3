"""RoPE takes in the norms of q and k."""

from fastpatch.ops.attention.rope import rope_op, with_norms
from fastpatch.ops.norm.norm_kernel import NormCall, norm
from fastpatch.programs.decode.trace import Node, Trace

KIND = "attention"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(rope_op):
        pairs = [(NormCall(*maker.args), x) for x in node.args[:2] if (maker := trace.made_by(x, norm))]
        # A part of a merged projection is not contiguous.
        pairs = [(call, x) for call, x in pairs if call.x.is_contiguous() or call.x.shape[:2] == x.shape[:2]]
        if len(pairs) == 2 and (others := with_norms(node.args, pairs[0][0], pairs[1][0])):
            trace.replace([node], Node(rope_op, (*(call.x.view(x.shape) for call, x in pairs), *others), node.results))

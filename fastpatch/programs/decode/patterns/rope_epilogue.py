"""RoPE joins the projections of q and k."""

from fastpatch.ops.attention.rope import NO_NORM, rope_op
from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.matvecs import add_epilogue
from fastpatch.programs.decode.trace import Trace

KIND = "attention"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(rope_op):
        q, k, cos, sin, _, _, dtype, interleaved, transposed, span, *_ = node.args
        if dtype is not q.dtype or transposed or span != NO_NORM or 1 not in q.shape[:2] or q.shape[3] % cos.shape[2]:
            continue
        if cos.is_contiguous() and sin.is_contiguous():
            settings = {"tables": (cos.flatten(0, 1), sin.flatten(0, 1)), "interleaved": interleaved}
            add_epilogue(trace, node, matvec.ROTATE, [q, k], head_size=q.shape[3], **settings)

"""RoPE joins the projections of q and k."""

import functools

import torch
from torch import Tensor

from fastpatch.ops.attention.rope import NO_NORM, rope_op
from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.matvecs import add_epilogue
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import is_same_view, share_memory

KIND = "attention"


def _twice_over(half: Tensor) -> Tensor:
    return torch.cat((half, half), -1)


def _share_among_layers(trace: Trace, table: Tensor) -> None:
    """gpt-oss gives each layer half a table, which would take a launch in every one to double."""
    if not (node := trace.made_by(table, aten.cat.default)) or len(node.args[0]) != 2:
        return
    half, other = node.args[0]
    is_changed = any(share_memory([half], x.changed) for x in trace.nodes)
    if is_same_view(half, other) and node.result.shape[-1] == 2 * half.shape[-1] and not is_changed:
        shared = functools.partial(trace.run.derive, _twice_over)
        trace.replace([node], Node(shared, (half,), node.results, name="twice_over"))


def apply(trace: Trace) -> None:
    for node in trace.calls_of(rope_op):
        _share_among_layers(trace, node.args[2])
        _share_among_layers(trace, node.args[3])
        q, k, cos, sin, _, _, dtype, interleaved, transposed, span, *_ = node.args
        if dtype is not q.dtype or transposed or span != NO_NORM or 1 not in q.shape[:2] or q.shape[3] % cos.shape[2]:
            continue
        if cos.is_contiguous() and sin.is_contiguous():
            settings = {"tables": (cos.flatten(0, 1), sin.flatten(0, 1)), "interleaved": interleaved}
            add_epilogue(trace, node, matvec.ROTATE, [q, k], head_size=q.shape[3], **settings)

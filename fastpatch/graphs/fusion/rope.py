"""RoPE takes in the norms of q and k. It joins their projections, or else waits for the attention that follows."""

from typing import Any

from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import made_by
from fastpatch.ops.attention.new_token import NewToken, Rotation
from fastpatch.ops.attention.rope import NO_NORM, rope_op, with_norms
from fastpatch.ops.linear import matvec
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import NormCall


def _as_epilogue(launches: Launches, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *others: Any) -> Any:
    _, _, dtype, interleaved, transposed, span, *_ = others
    if dtype is not q.dtype or transposed or span != NO_NORM or 1 not in q.shape[:2] or q.shape[3] % cos.shape[2]:
        return None
    if not (cos.is_contiguous() and sin.is_contiguous()):
        return None
    tables = cos.flatten(0, 1), sin.flatten(0, 1)
    return launches.add_epilogue(
        matvec.ROTATE, [q, k], [cos, sin], tables=tables, interleaved=interleaved, head_size=q.shape[3]
    )


def _rope(launches: Launches, *args: Any) -> Any:
    operands, settings = args[:6], args[6:]
    if (results := _as_epilogue(launches, *args)) is not None or not Rotation.fits_kernel(operands, settings):
        return results
    launches.send()
    q, k, _, _, *weights = operands
    outputs = launches.unwritten(q, q.shape), launches.unwritten(k, k.shape)
    is_settled = all(weight is None or launches.is_settled(weight) for weight in weights)
    launches.open = NewToken(Rotation(operands, settings, outputs), is_settled=is_settled)
    return outputs


def _rope_of_norms(launches: Launches, *args: Any) -> Any:
    norms, inputs = [], []
    for heads in args[:2]:
        if not (step := made_by(launches.pending.operand(heads), norm_kernel.norm)):
            return None
        norms.append(call := NormCall(*step.args))
        if not (call.x.is_contiguous() or call.x.shape[:2] == heads.shape[:2]):  # as a part of a merged projection is
            return None
        inputs.append(call.x.view(heads.shape))
    others = with_norms(args, *norms)
    return others and launches.dispatch(rope_op, *inputs, *others)


KIND = "attention"
PAIRS: Rules = {rope_op: _rope_of_norms}
RULES: Rules = {rope_op: _rope}

"""A norm joins the first launch of linear layers that reads it. So does the norm and add that closed a sublayer."""

from dataclasses import replace

from torch import Tensor

from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec, Norm, Sandwich
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, ALONE, NormCall, norm, norm_then_add
from fastpatch.programs.decode.trace import Node, Trace, stand_in

KIND = "mlp"


def fits_prologue(trace: Trace, node: Node) -> bool:
    call, is_weight = NormCall(*node.args), trace.run.is_weight
    if call.fusion not in (ALONE, ADD_AFTER) or call.clamp or call.dtype is not call.x.dtype:
        return False
    are_weights = is_weight(call.weight) and (call.bias is None or is_weight(call.bias))
    return are_weights and matvec.takes(call.x, call.other, call.weight, call.bias)


def _norm_before(trace: Trace, node: Node, op: object) -> tuple[Node, NormCall] | None:
    """The call of `op` that makes the input of a launch, and no other operand of it."""
    x = node.args[0].x
    if not (
        (maker := trace.made_by(x, op, until=node))
        and fits_prologue(trace, maker)
        and maker.result.shape[-1] == x.shape[1]
    ):
        return None
    return (maker, NormCall(*maker.args)) if sum(storage_of(y) in maker.makes for y in node.operands) == 1 else None


def _as_norm(call: NormCall, out: Tensor) -> Norm:
    return Norm(call.weight, out, call.eps, call.offset, call.rounding, call.bias, call.center)


def apply(trace: Trace) -> None:
    for node, launch in trace.launches(Matvec):
        if found := _norm_before(trace, node, norm):
            (maker, call), rows = found, launch.x
            trace.fuse([maker, node], replace(launch, x=call.x.view(rows.shape), norm=_as_norm(call, rows)))
    for node, launch in trace.launches(Matvec):
        if found := _norm_before(trace, node, norm_then_add):
            (maker, call), rows, normed = found, launch.x, stand_in(launch.x)
            sandwich = Sandwich(_as_norm(call, normed), call.other.view(rows.shape), rows)
            trace.fuse([maker, node], replace(launch, x=call.x.view(rows.shape), sandwich=sandwich), normed)

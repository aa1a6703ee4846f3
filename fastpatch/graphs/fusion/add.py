"""A residual add joins the linear layer before it, or else a norm on either side."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion import pointwise
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import made_by
from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.ops.linear import matvec
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, ADD_BEFORE, NormCall
from fastpatch.programs import recorder

aten = torch.ops.aten


def _are_alike(a: Any, b: Any) -> bool:
    """Whether they are contiguous tensors that a norm's kernel could add."""
    are_plain = all(is_plain_float(x) and x.is_contiguous() for x in (a, b))
    return are_plain and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _as_epilogue(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
    launch = launches.matvec
    if not (launch and isinstance(b, Tensor) and a.shape == b.shape and a.is_contiguous() and b.is_contiguous()):
        return None
    rows = len(launch.x)
    if not a.numel() or a.numel() % rows:
        return None
    for out, residual in (a, b), (b, a):
        total = launches.add_epilogue(matvec.ADD, [out], [residual], residual=residual.view(rows, -1))
        if total is not None:
            return total
    return None


def _hold(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
    """A small add is pending anyway, with the other pointwise operators."""
    if a.numel() <= pointwise.MOST_ELEMENTS or not _are_alike(a, b):
        return None
    out = launches.pending.allocate(a.shape, a.dtype, a.device)
    return launches.pending.put_off(out, aten.add.Tensor, a, b, into=torch.add, join=lambda *_: False)


def _norm_of_sum(launches: Launches, *args: Any) -> Tensor | None:
    """For more rows than a linear layer's prologue takes."""
    call = NormCall(*args)
    total, step = call.x, made_by(launches.pending.operand(call.x), aten.add.Tensor)
    if not (step and call.can_follow_an_add and _are_alike(*step.args) and _are_alike(total, step.args[0])):
        return None
    if matvec.takes(total):
        return None
    launches.write([call.weight, call.bias])
    launches.send()
    out = total.new_empty(total.shape, dtype=call.dtype)
    fused = call._replace(x=step.args[0], other=step.args[1], fusion=ADD_BEFORE)
    recorder.launch(norm_kernel.add_then_norm.into, (out, total), *fused)  # type: ignore[attr-defined]
    launches.pending.steps.pop(total.untyped_storage(), None)
    return out


def _sum_with_norm(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
    for normed, residual in ((a, b), (b, a)) if _are_alike(a, b) else ():
        if step := made_by(launches.pending.operand(normed), norm_kernel.norm):
            call = NormCall(*step.args)
            if call.can_precede_a_step and _are_alike(call.x, residual):
                return launches.dispatch(norm_kernel.norm_then_add, *call._replace(other=residual, fusion=ADD_AFTER))
    return None


KIND = "residual"
PAIRS: Rules = {norm_kernel.norm: _norm_of_sum, aten.add.Tensor: _sum_with_norm}
PATTERNS: Rules = {aten.add.Tensor: _as_epilogue}
RULES: Rules = {aten.add.Tensor: _hold}

"""A norm opens a launch, as the prologue of the linear layers that follow."""

from typing import Any

from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.linear import is_same
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec, Norm, Sandwich
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import NormCall


def _fits_prologue(launches: Launches, call: NormCall) -> bool:
    x, _, weight, bias, dtype = call[:5]
    if weight is None or call.clamp or dtype is not x.dtype or not matvec.takes(x, weight, bias):
        return False
    return launches.is_weight(weight) and (bias is None or launches.is_weight(bias))


def _prologue(call: NormCall, out: Tensor) -> Norm:
    rows = out.view(-1, out.shape[-1])
    return Norm(call.weight, rows, call.eps, call.offset, call.rounding, call.bias, call.center)


def _as_prologue(launches: Launches, out: Tensor, *args: Any) -> bool:
    if not _fits_prologue(launches, call := NormCall(*args)):
        return False
    norm, launch, x = _prologue(call, out), launches.matvec, call.x
    if launch and not (launch.norm or launch.layers) and is_same(x, launch.input) and norm.out.shape == launch.x.shape:
        launch.norm = norm
    else:
        launches.send()
        launches.open = Matvec(x.view(norm.out.shape), norm)
    return True


def _norm(launches: Launches, *args: Any) -> Tensor | None:
    call = NormCall(*args)
    if call.fusion != norm_kernel.ALONE or not call.x.numel():
        return None
    return launches.hold(call.x, call.dtype, norm_kernel.norm, *call, join=_as_prologue)


def _norm_then_add(launches: Launches, *args: Any) -> Tensor | None:
    """The norm that closes a sublayer opens the next one's launch."""
    call = NormCall(*args)
    x, residual = call[:2]
    if not (_fits_prologue(launches, call) and matvec.takes(x, residual)):
        return None
    launches.send()
    norm, total = _prologue(call, launches.unwritten(x, x.shape)), launches.unwritten(x, x.shape)
    rows = norm.out.shape
    launches.open = Matvec(x.view(rows), sandwich=Sandwich(norm, residual.view(rows), total.view(rows)))
    return total


RULES: Rules = {norm_kernel.norm: _norm, norm_kernel.norm_then_add: _norm_then_add}

"""A norm opens a launch, as the prologue of the linear layers that follow."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion import add
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.linear import is_same
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec, Norm, Sandwich
from fastpatch.ops.norm import norm_kernel

Maybe = Tensor | None


def _prologue(
    launches: Launches, x: Tensor, weight: Maybe, bias: Maybe, dtype: torch.dtype, *settings: Any
) -> Norm | None:
    eps, offset, rounding, center, clamp, _, _ = settings
    if weight is None or clamp or dtype is not x.dtype or not matvec.takes(x, weight, bias):
        return None
    if not (launches.is_weight(weight) and (bias is None or launches.is_weight(bias))):
        return None
    out = launches.unwritten(x, x.shape)
    return Norm(weight, out.view(-1, x.shape[-1]), eps, offset, rounding, bias, center)


def _norm(launches: Launches, x: Tensor, _: Maybe, *settings: Any) -> Maybe:
    if settings[-2] != norm_kernel.ALONE or not (norm := _prologue(launches, x, *settings)):
        return None
    launch = launches.matvec
    if launch and not (launch.norm or launch.layers) and is_same(x, launch.input) and norm.out.shape == launch.x.shape:
        launch.norm = norm
    else:
        launches.send()
        launches.open = Matvec(x.view(norm.out.shape), norm)
    return norm.out.view(x.shape)


def _norm_then_add(launches: Launches, x: Tensor, residual: Tensor, *settings: Any) -> Maybe:
    """The norm that closes a sublayer opens the next one's launch."""
    if settings[-2] != norm_kernel.ADD_AFTER or residual.shape != x.shape or not matvec.takes(x, residual):
        return None
    if not (norm := _prologue(launches, x, *settings)):
        return None
    launches.send()
    total, rows = launches.unwritten(x, x.shape), norm.out.shape
    launches.open = Matvec(x.view(rows), sandwich=Sandwich(norm, residual.view(rows), total.view(rows)))
    return total


def _add_then_norm(launches: Launches, x: Tensor, other: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> Any:
    """The add ends one launch, and the norm opens the next."""
    if (total := add.residual_add(launches, x, other)) is None:
        return None
    arguments = total, None, weight, bias, *settings[:-2], norm_kernel.ALONE, 0
    return launches.__torch_dispatch__(norm_kernel.norm, (), arguments), total


RULES: Rules = {
    norm_kernel.norm: _norm,
    norm_kernel.norm_then_add: _norm_then_add,
    norm_kernel.add_then_norm: _add_then_norm,
}

"""An RMS norm opens a launch, as the prologue of the linear layers that follow."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion import add
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec, Norm
from fastpatch.ops.norm import norm_kernel

Maybe = Tensor | None


def _norm(
    launches: Launches, x: Tensor, _: Maybe, weight: Maybe, bias: Maybe, dtype: torch.dtype, *settings: Any
) -> Maybe:
    eps, offset, rounding, center, clamp, fusion, _ = settings
    if weight is None or bias is not None or center or clamp or fusion != norm_kernel.ALONE:
        return None
    if not (dtype is x.dtype and matvec.takes(x, weight) and launches.is_weight(weight)):
        return None
    launches.send()
    out, width = launches.unwritten(x, x.shape), x.shape[-1]
    launches.open = Matvec(x.view(-1, width), Norm(weight, out.view(-1, width), eps, offset, rounding))
    return out


def _add_then_norm(launches: Launches, x: Tensor, other: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> Any:
    """The add ends one launch, and the norm opens the next."""
    if (total := add.residual_add(launches, x, other)) is None:
        return None
    arguments = total, None, weight, bias, *settings[:-2], norm_kernel.ALONE, 0
    return launches.__torch_dispatch__(norm_kernel.norm, (), arguments), total


RULES: Rules = {norm_kernel.norm: _norm, norm_kernel.add_then_norm: _add_then_norm}

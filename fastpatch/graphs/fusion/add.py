"""A residual add joins the linear layer before it."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.ops.linear import matvec


def residual_add(launches: Launches, a: Tensor, b: Tensor | float) -> Tensor | None:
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


KIND = "residual"
PATTERNS: Rules = {torch.ops.aten.add.Tensor: residual_add}

"""Many models make their rotary angles with a product over an axis of one, which is a pointwise operator."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules

aten = torch.ops.aten


def _outer_product(launches: Launches, a: Tensor, b: Tensor) -> Tensor | None:
    if not (a.dim() == b.dim() == 3 and a.shape[2] == 1 and b.shape[:2] == (len(a), 1) and a.dtype is b.dtype):
        return None
    return launches.pending.put_off_pointwise(aten.mul.Tensor, (a, b), {})


KIND = "activation"
PATTERNS: Rules = {aten.bmm.default: _outer_product}

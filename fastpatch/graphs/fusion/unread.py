"""Mask code asks whether a mask is all true, and in a recorded step never reads the answer. So that is put off too."""

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules


def _all(launches: Launches, x: Tensor) -> Tensor | None:
    if x.dtype is not torch.bool or not launches.pending.step_of(x):
        return None
    return launches.pending.put_off(launches.pending.allocate((), x.dtype, x.device), torch.ops.aten.all.default, x)


PATTERNS: Rules = {torch.ops.aten.all.default: _all}

"""The precision in which references compute, as kernels do: fp32, or fp64 if that is what they are given."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

"""The activation functions that kernels can apply."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SILU, SIGMOID, GELU, GELU_TANH, RELU = range(5)  # the kernels' Activation

ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    F.silu,
    torch.sigmoid,
    F.gelu,
    lambda x: F.gelu(x, approximate="tanh"),
    F.relu,
)

"""The norm modules.

Their metaclass lets a patched stock norm count as an instance without inheriting from them. Inheriting would hand it a
second __init__ and, from nn.LayerNorm, other weight decay and initialisation.
"""

from abc import ABCMeta
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.ops.core.checks import check_bool, check_float_tensor, check_number, check_size
from fastpatch.ops.norm.variants import ROUNDINGS, check_operands, layer_norm, normalize, rms_recipe

Device = torch.device | str | int | None


def tensor_of(module: nn.Module, name: str) -> Any:
    """getattr, without the microsecond that nn.Module.__getattr__ takes to find a parameter."""
    parameter = module._parameters.get(name)
    return getattr(module, name) if parameter is None else parameter


def _check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")


class FastT5LayerNorm(nn.Module, metaclass=ABCMeta):
    """Drop-in for transformers' T5LayerNorm. `clamp=True` saturates fp16 output at +-65504 and keeps NaN."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        clamp: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("hidden_size", hidden_size)
        _check_dtype(dtype)
        self.variance_epsilon = rms_recipe(eps, "t5", 0.0, clamp).eps
        self.clamp = clamp
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = tensor_of(self, "weight")
        return normalize(hidden_states, weight, None, (self.variance_epsilon, 0.0, ROUNDINGS["t5"], False, self.clamp))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}, clamp={self.clamp}"


class FastRMSNorm(nn.Module, metaclass=ABCMeta):
    """RMS norm in the variants that models use. See `ops.rms_norm`. The scale, weight + weight_offset, starts at 1."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        rounding: str = "llama",
        weight_offset: float = 0.0,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("hidden_size", hidden_size)
        check_bool("elementwise_affine", elementwise_affine)
        _check_dtype(dtype)
        self.eps, self.weight_offset = rms_recipe(eps, rounding, weight_offset, False)[:2]
        self.hidden_size = hidden_size
        self.rounding = rounding
        weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None
        self.register_parameter("weight", weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if (weight := tensor_of(self, "weight")) is not None:
            nn.init.constant_(weight, 1.0 - self.weight_offset)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = tensor_of(self, "weight")
        if weight is None:
            check_operands(hidden_states, None, None)
            if hidden_states.shape[-1] != self.hidden_size:
                raise ValueError(f"x: expected width {self.hidden_size}, got shape {tuple(hidden_states.shape)}")
        recipe = (self.eps, self.weight_offset, ROUNDINGS[self.rounding], False, False)
        return normalize(hidden_states, weight, None, recipe)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, rounding={self.rounding!r}, weight_offset={self.weight_offset}"


class FastLayerNorm(nn.LayerNorm, metaclass=ABCMeta):
    """Drop-in for nn.LayerNorm."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if not shape:
            raise ValueError(f"normalized_shape: expected at least one size, got {normalized_shape!r}")
        for size in shape:
            check_size("normalized_shape", size)
        check_number("eps", eps, minimum=0)
        _check_dtype(dtype)
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        check_float_tensor("x", input)
        axes = len(self.normalized_shape)
        if input.shape[-axes:] != self.normalized_shape:
            raise ValueError(f"x: expected a shape that ends in {self.normalized_shape}, got {tuple(input.shape)}")
        weight, bias = tensor_of(self, "weight"), tensor_of(self, "bias")
        if axes == 1:
            return layer_norm(input, weight, bias, self.eps)
        weight, bias = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
        return layer_norm(input.flatten(-axes), weight, bias, self.eps).view(input.shape)

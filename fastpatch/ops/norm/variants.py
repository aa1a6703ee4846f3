"""RMS norm and layer norm: their variants, dtype rules and argument checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.checks import (
    REAL_TYPES,
    check_bool,
    check_choice,
    check_float_tensor,
    check_number,
    check_same_device,
)
from fastpatch.ops.core.dispatch import HALF_TYPES, launches_directly
from fastpatch.ops.core.layout import in_memory_order, with_dense_rows
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.sharded import on_local_rows
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import ALONE, TO_INPUT, TO_WEIGHT, UNROUNDED

ROUNDINGS = {"llama": TO_INPUT, "t5": TO_WEIGHT, "fp32": UNROUNDED}


class Recipe(NamedTuple):
    """Which norm to compute."""

    eps: float
    offset: float = 0.0
    rounding: int = UNROUNDED
    center: bool = False
    clamp: bool = False


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    rounding: str = "llama",
    weight_offset: float = 0.0,
    clamp: bool = False,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset) over the last axis, accumulated in fp32.

    `rounding` picks the output dtype: "llama" promotes x's and the weight's, "t5" takes the weight's, "fp32" keeps x's.
    `clamp` saturates fp16 output at +-65504 and keeps NaN.
    """
    return normalize(x, weight, None, rms_recipe(eps, rounding, weight_offset, clamp))


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """F.layer_norm over the last axis: the result is contiguous and has x's dtype, or fp32 under CUDA autocast."""
    check_number("eps", eps, minimum=0)
    return torch_like_layer_norm(x, weight, bias, float(eps))


def rms_recipe(eps: float, rounding: str, weight_offset: float, clamp: bool) -> Recipe:
    check_number("eps", eps, minimum=0)
    check_choice("rounding", rounding, ROUNDINGS)
    check_number("weight_offset", weight_offset)
    check_bool("clamp", clamp)
    return Recipe(float(eps), float(weight_offset), ROUNDINGS[rounding], False, clamp)


def check_operands(x: Any, weight: Any, bias: Any) -> None:
    if not isinstance(x, Tensor) or x.dtype not in REAL_TYPES or not x.dim():
        check_float_tensor("x", x)
        raise ValueError("x: expected at least one axis, got a scalar")
    if weight is not None:
        _check_per_feature("weight", weight, x)
    if bias is not None:
        _check_per_feature("bias", bias, x)


def _check_per_feature(name: str, value: Tensor, x: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in REAL_TYPES:
        check_float_tensor(name, value)
    if value.shape != (x.shape[-1],):
        if value.dim() != 1:
            raise ValueError(f"{name}: expected one axis, got shape {tuple(value.shape)}")
        raise ValueError(f"x: expected width {len(value)}, like {name}, got shape {tuple(x.shape)}")
    if value.device != x.device:
        check_same_device(name, value, x)


def output_dtype(x: torch.dtype, weight: Tensor | None, rounding: int) -> torch.dtype:
    if weight is None or rounding == UNROUNDED or weight.dtype is x:
        return x
    return (
        weight.dtype if rounding == TO_WEIGHT and weight.dtype in HALF_TYPES else torch.promote_types(x, weight.dtype)
    )


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, recipe: tuple[float, float, int, bool, bool]
) -> Tensor:
    """Checks the tensors and computes the norm that `recipe` describes. The result is laid out like `x`."""
    eps, offset, rounding, center, clamp = recipe
    if not clamp and launches_directly(x, weight, bias) and x.is_contiguous():  # most calls: each microsecond shows
        out = torch.empty_like(x)
        if kernels.try_norm(x, weight, bias, out, eps, offset, rounding, center):
            return out
    check_operands(x, weight, bias)
    if type(x) is not Tensor and not torch.compiler.is_compiling():
        sharded = on_local_rows(lambda *local: normalize(local[0], local[1], local[2], recipe), x, weight, bias)
        if sharded is not None:
            return sharded
    dtype = output_dtype(x.dtype, weight, rounding)
    settings = (dtype, eps, offset, rounding, center, clamp and dtype is torch.float16, ALONE, 0)
    if x.is_contiguous() or torch.compiler.is_compiling():  # a compiler picks its own layouts
        return norm_kernel.norm(x, None, weight, bias, *settings)
    return in_memory_order(lambda rows: norm_kernel.norm(rows, None, weight, bias, *settings), x)


def torch_like_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if not torch.is_autocast_enabled("cuda"):
        if type(x) is Tensor and not x.is_contiguous():  # Else the result would be copied to its layout, and back.
            x = with_dense_rows(x)
        return normalize(x, weight, bias, (eps, 0.0, UNROUNDED, True, False)).contiguous()
    check_operands(x, weight, bias)
    dtype = torch.float32 if x.is_cuda and x.dtype in HALF_TYPES else x.dtype
    return norm_kernel.norm(x, None, weight, bias, dtype, eps, 0.0, UNROUNDED, True, False, ALONE, 0).contiguous()


def gated_normalize(
    x: Tensor, gate: Tensor, weight: Tensor | None, dtype: torch.dtype, recipe: Recipe, fusion: int, activation: int
) -> Tensor:
    """RMS norm, with the activated gate multiplied in before (GATE_BEFORE) or after it (GATE_AFTER)."""
    return norm_kernel.norm(x, gate, weight, None, dtype, *recipe, fusion, activation)

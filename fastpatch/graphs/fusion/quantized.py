"""A product with a quantised weight becomes a layer that reads the weight as it is stored.

Libraries spell 8-bit products with torch's operators, as `x @ (data.float() * scales).to(x.dtype)` or as
`(x @ data.to(x.dtype)) * scales`. The casts are put off, so they never run if the product takes them in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.linear import add_layer, takes_layer
from fastpatch.graphs.fusion.pointwise import common_dtype
from fastpatch.graphs.fusion.steps import View, is_plain_cast, made_by, uncast
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.core.operands import tensors_in
from fastpatch.ops.linear.weights import EightBit, Weight

aten = torch.ops.aten
_EIGHT_BIT = (torch.int8, torch.float8_e4m3fn)


def _stored(launches: Launches, x: Any) -> Tensor | None:
    """The 8-bit weight of which `x` is a cast."""
    if isinstance(x, View) and x.step.func is aten._to_copy.default and launches.is_weight(x.step.args[0]):
        data = x.of_operand(x.step.args[0])
        return data if isinstance(data, Tensor) and data.dtype in _EIGHT_BIT else None
    return None


def _with_scales(launches: Launches, data: Tensor | None, scales: Any) -> EightBit | None:
    """`data` is [inputs, outputs], and `scales` was broadcast against it."""
    if data is None or not launches.is_weight(scales) or scales.dim() > 2 or scales.numel() not in (1, data.shape[1]):
        return None
    if scales.dim() == 2 and len(scales) > 1:
        return None
    return EightBit(data.t(), (scales[0] if scales.dim() == 2 else scales).expand(data.shape[1]))


def _dequantized(launches: Launches, x: Any) -> EightBit | None:
    """The weight whose transpose `x` is."""
    x = uncast(x)
    if not (isinstance(x, View) and x.step.func is aten.mul.Tensor and x.layout.offset == 0):
        return None
    (data, scales), own = x.step.args, x.step.layout
    if not isinstance(data, View) or data.shape != own.shape or len(own.shape) != 2:
        return None
    stored, scales = _stored(launches, data), uncast(scales)
    if x.layout == own:
        return _with_scales(launches, stored, scales)
    if stored is None or not isinstance(scales, Tensor) or x.layout[:2] != (own.shape[::-1], own.strides[::-1]):
        return None
    return _with_scales(launches, stored.t(), torch.atleast_2d(scales).t()) if scales.dim() <= 2 else None


def _like(launches: Launches, x: Tensor, dtype: torch.dtype) -> Tensor:
    return launches.pending.allocate(x.shape, dtype, x.device, x.stride())


def _is_dense_matrix(x: Tensor) -> bool:
    return x.dim() == 2 and x.numel() > 0 and (x.is_contiguous() or x.t().is_contiguous())


def _cast(launches: Launches, x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    if dtype not in FLOAT_TYPES or not dtype or not is_plain_cast(x, **options):
        return None
    operand = launches.pending.operand(x)
    if isinstance(operand, View) and isinstance(packed := operand.step.func, _Packed) and operand.whole():
        rows = uncast(operand.step.args[0])
        if isinstance(rows, Tensor) and rows.dtype is dtype:
            out = add_layer(launches, rows, packed.weight, None)
            return out if out is None else out.view(x.shape)
    is_scaled = isinstance(operand, View) and operand.step.func is aten.mul.Tensor
    is_dequantized = is_scaled and _stored(launches, operand.step.args[0]) is not None
    if _is_dense_matrix(x) and (launches.is_weight(x) or is_dequantized):
        return launches.pending.put_off(_like(launches, x, dtype), aten._to_copy.default, x)
    return None


def _scale(launches: Launches, x: Tensor, scales: Any) -> Tensor | None:
    operand = launches.pending.operand
    if not isinstance(scales, Tensor) or scales.dim() > 2 or common_dtype(x, scales) is not x.dtype:
        return None
    if (product := made_by(operand(x), aten.mm.default)) and x.shape == product.layout.shape:
        weight = _with_scales(launches, _stored(launches, product.args[1]), uncast(operand(scales)))
        return None if weight is None else add_layer(launches, product.args[0], weight, None)
    fits = all(size in (1, own) for size, own in zip(scales.shape[::-1], x.shape[::-1], strict=False))
    if _is_dense_matrix(x) and fits and scales.device == x.device and _stored(launches, operand(x)) is not None:
        return launches.pending.put_off(_like(launches, x, x.dtype), aten.mul.Tensor, x, scales, into=torch.mul)
    return None


def _product(launches: Launches, x: Tensor, transposed: Tensor, bias: Tensor | None = None) -> Tensor | None:
    operand = launches.pending.operand(transposed)
    if x.dtype is not transposed.dtype or x.shape[1] != len(transposed):
        return None
    if (weight := _dequantized(launches, operand)) is not None:
        return add_layer(launches, x, weight, bias)
    if bias is not None or _stored(launches, operand) is None:
        return None
    launches.write([x])
    out = launches.pending.allocate((len(x), transposed.shape[1]), x.dtype, x.device)
    return launches.pending.put_off(out, aten.mm.default, x, transposed, into=torch.mm)


class _Packed(NamedTuple):
    """A library's product in fp32, which may yet be cast back to the half type of its input."""

    operator: Any
    weight: Weight

    def __call__(self, *args: Any) -> Tensor:
        return self.operator(*args)


def packed_product(
    operator: Any, describe: Callable[..., tuple[Weight, Tensor | None] | None], launches: Launches, *args: Any
) -> Tensor | None:
    """The pattern for a library's own `operator`, whose first argument is the input and whose others are weights."""
    x = args[0]
    if not (all(map(launches.is_weight, tensors_in(args[1:]))) and (described := describe(*args))):
        return None
    weight, bias = described
    if (out := add_layer(launches, x, weight, bias)) is not None:
        return out
    rows = uncast(launches.pending.operand(x))
    if bias is not None or not (isinstance(rows, Tensor) and takes_layer(launches, rows, weight, None)):
        return None
    out = launches.pending.allocate((*x.shape[:-1], len(weight)), x.dtype, x.device)
    return launches.pending.put_off(out, _Packed(operator, weight), *args)


KIND = "mlp"
PATTERNS: Rules = {
    aten._to_copy.default: _cast,
    aten.mul.Tensor: _scale,
    aten.mm.default: _product,
    aten.addmm.default: lambda launches, bias, x, transposed: _product(launches, x, transposed, bias),
}

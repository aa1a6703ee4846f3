"""A product with a quantised weight becomes a linear layer that reads the weight as it is stored.

Libraries spell 8-bit products with torch's operators, as `x @ (data.float() * scales).to(x.dtype)` or as
`(x @ data.to(x.dtype)) * scales`. Nothing reads the casts afterwards, so they never run.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.linear.packed_linear import packed_product
from fastpatch.ops.linear.weights import Packed
from fastpatch.programs.decode.matvecs import replace_with_layer
from fastpatch.programs.decode.trace import PRODUCTS, Trace, aten, factors_of
from fastpatch.programs.decode.views import is_same_view

KIND = "mlp"


def _eight_bit(trace: Trace, cast: Any, scales: Any) -> Packed | None:
    """`cast` is of the [inputs, outputs] data, and `scales` was broadcast against it."""
    data, scales = trace.before_cast(cast), trace.uncast(scales)
    if data is None or data.dim() != 2 or data.dtype not in (torch.int8, torch.float8_e4m3fn):
        return None
    if not trace.run.is_weight(scales) or scales.shape[:-1] not in ((), (1,)):
        return None
    return Packed.per_output(data.t(), scales)


def _dequantized(trace: Trace, weight: Tensor) -> Packed | None:
    product = trace.maker_of(weight := trace.uncast(weight))
    if not (product and product.function is aten.mul.Tensor and all(isinstance(y, Tensor) for y in product.args)):
        return None
    (cast, scales), result = product.args, product.result
    if cast.shape != result.shape or result.dim() != 2:
        return None
    if is_same_view(weight, result.t()):
        return _eight_bit(trace, cast, scales)
    return _eight_bit(trace, cast.t(), torch.atleast_2d(scales).t()) if is_same_view(weight, result) else None


def apply(trace: Trace) -> None:
    for node in trace.calls_of(packed_product):
        if all(map(trace.run.is_weight, node.operands[1:])):
            replace_with_layer(trace, [node], node.args[0], Packed.from_arguments(*node.args[2:]), node.args[1])
    for node in trace.calls_of(*PRODUCTS):
        x, dense, bias = factors_of(node)
        if (weight := _dequantized(trace, dense)) is not None:
            replace_with_layer(trace, [node], x, weight, bias)
    for node in trace.calls_of(aten.mul.Tensor):
        x, cast = trace.arguments_of(node.args[0], aten.mm.default)
        if x is None or node.result.shape != node.args[0].shape:
            continue
        if (weight := _eight_bit(trace, cast, node.args[1])) is not None:
            replace_with_layer(trace, [node], x, weight, None)

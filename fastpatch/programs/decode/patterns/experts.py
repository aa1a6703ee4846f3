"""A product with chosen experts becomes a launch. The gate joins the first one, and the residual add the second."""

import itertools
import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastpatch.ops.activation.activations import GELU, GELU_TANH, SILU
from fastpatch.ops.linear import experts
from fastpatch.ops.linear.experts import Gate, Products
from fastpatch.programs.decode.patterns.activation import ACTIVATIONS, activation_of
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import is_same_view

KIND = "mlp"


def _undone(trace: Trace, x: Any, func: Any, *missing: float) -> tuple[Any, ...]:
    """The operand and the numbers of which `func` made `x`; or `x` itself, and the numbers that change nothing."""
    node = trace.made_by(x, func)
    if not node or node.result.shape != x.shape or any(type(y) not in (int, float, type(None)) for y in node.args[1:]):
        return x, *missing
    given = *node.args[1:], None, None
    return node.args[0], *(float(z if y is None else y) for y, z in zip(given, missing, strict=False))


def _capped(trace: Trace, x: Any) -> tuple[Any, float]:
    source, low, high = _undone(trace, x, aten.clamp.default, -math.inf, math.inf)
    return (source, high) if low == -math.inf else (x, math.inf)


def _activation(trace: Trace, x: Any) -> tuple[Any, int, float] | None:
    """Its operand, its kind and its sharpness."""
    node = trace.made_by(x, *ACTIVATIONS)
    if node and (kind := activation_of(node)) in (SILU, GELU, GELU_TANH) and node.result.shape == x.shape:
        return node.args[0], kind, 1.0
    factors = trace.arguments_of(x, aten.mul.Tensor)
    for gate, other in factors, factors[::-1]:
        source, sharpness = _undone(trace, trace.argument_of(other, aten.sigmoid.default), aten.mul.Tensor, 1.0)
        if isinstance(gate, Tensor) and is_same_view(source, gate):
            return gate, SILU, sharpness
    return None


def _gate_of(trace: Trace, x: Tensor, product: Tensor) -> Gate | None:
    """If `x` is a gate on the two sides of `product`."""
    if x.shape != (len(product), product.shape[1] // 2):
        return None
    factors = trace.arguments_of(x, aten.mul.Tensor)
    for left, right in factors, factors[::-1]:
        activated, activated_limit = _capped(trace, left)
        if found := _activation(trace, activated):
            gate, limit = _capped(trace, found[0])
            clamped, offset = _undone(trace, right, aten.add.Tensor, 0.0)
            up, low, high = _undone(trace, clamped, aten.clamp.default, -math.inf, math.inf)
            for interleaved in False, True:
                result = Gate(interleaved, *found[1:], limit, activated_limit, low, high, offset)
                is_ordered = not any(map(math.isnan, result))  # The kernel's comparisons would ignore a NaN.
                if is_ordered and all(map(is_same_view, (gate, up), result.sides(product))):
                    return result
    return None


def _add_residual(trace: Trace, node: Node, launch: Products) -> None:
    """It does not wait for a residual that comes later, as the first product has asked L2 for its weights."""
    shape, earlier = launch.out.shape, [None, *trace.before(node)]
    for add, _, residual in trace.partners_of(launch.out, aten.add.Tensor):
        if residual.is_contiguous() and trace.maker_of(residual) in earlier:
            trace.fuse([node, add], replace(launch, residual=residual.view(shape), total=add.result.view(shape)))
            return


def apply(trace: Trace) -> None:
    for node in trace.calls_of(experts.expert_product):
        if experts.takes(*(operands := experts.operands_of(*node.args))):
            fields: Any = *operands, node.result
            trace.fuse([node], Products(*fields))
    for (node, first), (_, second) in itertools.pairwise(list(trace.launches(Products))):
        gate = _gate_of(trace, second.x, first.out) if first.weights is None else None
        if gate and gate.suits(first.weight, first.transposed):
            maker: Any = trace.maker_of(second.x)
            trace.fuse([node, maker], replace(first, gate=gate, gated=second.x))
    for node, launch in trace.launches(Products):
        if launch.weights is not None:
            _add_residual(trace, node, launch)

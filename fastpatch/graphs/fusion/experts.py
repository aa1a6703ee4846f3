"""A product with chosen experts opens a launch. The gate after the first joins it, and the residual add the second."""

import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion import routing
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.linear import is_same
from fastpatch.graphs.fusion.steps import View, layout_of, made_by
from fastpatch.ops.activation.activations import GELU, GELU_TANH, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear import experts
from fastpatch.ops.linear.experts import Gate, Products

aten = torch.ops.aten


def _open(launches: Launches) -> Products | None:
    return launches.open if isinstance(launches.open, Products) else None


def _identity(x: Any) -> object:
    if isinstance(x, View):
        return x.whole() or x
    return (x.data_ptr(), x.dtype, x.shape, layout_of(x).axes) if isinstance(x, Tensor) else None


def _undone(x: Any, func: Any, *missing: float) -> tuple[Any, ...]:
    """The operand and the numbers of which `func` made `x`; or `x` itself, and the numbers that change nothing."""
    step = made_by(x, func)
    if not step or any(y is not None and type(y) not in (int, float) for y in step.args[1:]):
        return x, *missing
    given = *step.args[1:], None, None
    return step.args[0], *(float(z if y is None else y) for y, z in zip(given, missing, strict=False))


def _capped(x: Any) -> tuple[Any, float]:
    source, low, high = _undone(x, aten.clamp.default, -math.inf, math.inf)
    return (source, high) if low == -math.inf else (x, math.inf)


def _activation(x: Any) -> tuple[Any, int, float] | None:
    """Its operand, its kind and its sharpness."""
    if step := made_by(x, aten.silu.default):
        return step.args[0], SILU, 1.0
    if (step := made_by(x, gated_activation)) and step.args[1] is None and step.args[2] in (GELU, GELU_TANH):
        return step.args[0], step.args[2], 1.0
    step = made_by(x, aten.mul.Tensor)
    for gate, other in (step.args, step.args[::-1]) if step else ():
        if sigmoid := made_by(other, aten.sigmoid.default):
            source, sharpness = _undone(sigmoid.args[0], aten.mul.Tensor, 1.0)
            if _identity(source) == _identity(gate):
                return gate, SILU, sharpness
    return None


def _gate_of(x: Any, product: Tensor) -> Gate | None:
    """If `x` is a gate on the two sides of `product`."""
    step = made_by(x, aten.mul.Tensor)
    if not step or product.shape[1] % 16 or x.shape != (len(product), product.shape[1] // 2):
        return None
    for left, right in step.args, step.args[::-1]:
        activated, activated_limit = _capped(left)
        if found := _activation(activated):
            gate, limit = _capped(found[0])
            clamped, offset = _undone(right, aten.add.Tensor, 0.0)
            up, low, high = _undone(clamped, aten.clamp.default, -math.inf, math.inf)
            for interleaved in False, True:
                result = Gate(interleaved, *found[1:], limit, activated_limit, low, high, offset)
                is_ordered = not any(map(math.isnan, result))  # the kernel's comparisons would ignore a NaN
                if is_ordered and [*map(_identity, (gate, up))] == [*map(_identity, result.sides(product))]:
                    return result
    return None


def _products(
    launches: Launches, x: Tensor, index: Tensor, weight: Tensor, bias: Any, weights: Any, transposed: bool
) -> Any:
    if not experts.takes(x, index, weight, bias, weights, transposed):
        return None
    before = _open(launches)
    follows = before is not None and before.index is index and launches.is_weight(weight)
    if (
        before
        and before.weights is None
        and before.gated is None
        and (gate := _gate_of(launches.pending.operand(x), before.out))
    ):
        before.gate = gate
        x = before.gated = launches.unwritten(x, x.shape)
    if before and follows and (len(weight), weight.dtype) == (len(before.weight), before.weight.dtype):
        before.upcoming = weight
    routing.write_choice(launches, index, weight)
    launches.write([x, index, weight, bias, weights])
    launches.send()
    out = launches.unwritten(x, experts.result_shape(index, weight, weights, transposed))
    launches.open = Products(x, index, weight, bias, weights, transposed, out.view(out.shape), reads_early=follows)
    return out


def _gelu(launches: Launches, x: Tensor, approximate: str = "none") -> Tensor | None:
    """It is put off like the rest of a gate."""
    if not (_open(launches) and launches.awaits(x) and x.dim() == 2 and x.stride(0) >= x.stride(1) > 0):
        return None
    out = launches.pending.allocate(x.shape, x.dtype, x.device)
    return launches.pending.put_off(out, gated_activation, x, None, GELU if approximate == "none" else GELU_TANH)


def _residual_add(launches: Launches, a: Tensor, b: Any) -> Tensor | None:
    launch = _open(launches)
    if not launch or launch.weights is None or launch.total is not None or not isinstance(b, Tensor):
        return None
    for update, residual in (a, b), (b, a):
        is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and residual.is_contiguous()
        if is_alike and is_same(update, launch.out) and not launches.awaits(residual):
            launches.write([residual])
            total = launches.unwritten(a, a.shape)
            launch.residual, launch.total = residual.view(launch.out.shape), total.view(launch.out.shape)
            return total
    return None


KIND = "mlp"
PATTERNS: Rules = {experts.expert_linear: _products, aten.gelu.default: _gelu, aten.add.Tensor: _residual_add}

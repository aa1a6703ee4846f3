"""An MLP's hidden units in training: dropout(activation(gate + bias) * up). All but the gate are optional.

`bias` is that of the linear layer that has made the gate, which is added here because its gradient then comes with the
same launch. It may have any dtype. `up` has the shape and dtype of the gate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.axis.column_sums import odd_width
from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op, gradients_of
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned, as_rows, packed, packed_or_none
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.dropout.masks import factors

_OPERANDS = "Tensor gate, Tensor? up, Tensor? bias, Tensor? seed, int activation, int site, int dropped_levels"


def _reference(gate: Tensor, up: Any, bias: Any, seed: Any, activation: int, site: int, dropped_levels: int) -> Tensor:
    wide = widened(gate)
    units = ACTIVATIONS[activation](wide if bias is None else wide + bias)
    units = units if up is None else units * up
    return (units if seed is None else units * factors(seed, site, dropped_levels, gate.shape)).to(gate.dtype)


def _allocate(gate: Tensor, *_: Any) -> Tensor:
    return new_empty(gate, gate.shape)


def _as_kernels_read(gate: Tensor, up: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    return aligned(as_rows(gate)), None if up is None else aligned(as_rows(up)), packed_or_none(bias)


def _launch(gate: Tensor, up: Tensor | None, bias: Tensor | None, seed: Tensor | None, *settings: int) -> Tensor:
    out = _allocate(gate)
    launch(kernels.hidden_units, *_as_kernels_read(gate, up, bias), seed, out, *settings)
    return out


def _backward_reference(grad: Tensor, gate: Tensor, up: Any, bias: Any, *rest: Any) -> list[Tensor]:
    *others, trains_bias = rest
    grads = gradients_of(lambda *tensors: _reference(*tensors, *others), [gate, up, bias], grad)
    return [x for x in grads[: 3 if trains_bias else 2] if x is not None]


def _empty_results(grad: Tensor, gate: Tensor, up: Any, bias: Any, *rest: Any) -> list[Tensor | None]:
    trains_bias = rest[-1]
    like = gate, up, bias if trains_bias else None
    return [None if x is None else new_empty(x, x.shape) for x in like]


def _launch_backward(grad: Tensor, gate: Tensor, up: Any, bias: Any, seed: Any, *settings: Any) -> list[Tensor]:
    results, partials = _empty_results(grad, gate, up, bias, *settings), None
    if results[2] is not None:
        partials = new_empty(gate, (kernels.hidden_unit_parts(gate), gate.shape[-1]), torch.float32)
    operands = packed(grad), *_as_kernels_read(gate, up, bias), seed
    launch(kernels.hidden_units_backward, *operands, *results, partials, *settings[:3])
    return [x for x in results if x is not None]


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    results = backward(grads[0], *saved, *settings, needs[2])
    return results[0], None if saved[1] is None else results[1], results[-1] if needs[2] else None, None


hidden_units = define_op(
    "hidden_units",
    f"({_OPERANDS}) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
    gradient=_gradient,
    limit=odd_width,
    is_listed=True,
)
# It gives the gradients of the gate, `up` and the bias (if that trains).
backward = define_op(
    "hidden_units_backward",
    f"(Tensor grad, {_OPERANDS}, bool trains_bias) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=lambda *args: [x for x in _empty_results(*args) if x is not None],
    dtypes=FLOAT_TYPES | {torch.int64},
    limit=odd_width,
)

"""activation(gate) * up, or the activation alone. `up` has the shape and dtype of `gate`; a sigmoid has no kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.core.dispatch import Gradients, define_op, gradients_of
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import as_rows
from fastpatch.ops.core.library import kernels


def _reference(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    activated = ACTIVATIONS[activation](gate)
    return activated if up is None else activated * up


def _allocate(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return new_empty(gate, gate.shape)


def _launch(gate: Tensor, up: Tensor | None, activation: int, outputs: Sequence[Tensor] = ()) -> Tensor:
    out = outputs[0] if outputs else _allocate(gate, up, activation)
    launch(kernels.gated_activation, as_rows(gate), None if up is None else as_rows(up), out, activation)
    return out


def _backward_reference(
    grad: Tensor, gate: Tensor, up: Tensor | None, activation: int, recomputes: bool
) -> list[Tensor]:
    grads = gradients_of(lambda gate, up: _reference(gate, up, activation), [gate, up], grad)
    return [x for x in (*grads, _reference(gate, up, activation) if recomputes else None) if x is not None]


def _allocate_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, activation: int, recomputes: bool
) -> list[Tensor]:
    return [gate.new_empty(gate.shape) for _ in range(1 + (up is not None) + recomputes)]


def _launch_backward(grad: Tensor, gate: Tensor, up: Tensor | None, activation: int, recomputes: bool) -> list[Tensor]:
    results = _allocate_backward(grad, gate, up, activation, recomputes)
    operands = as_rows(grad), as_rows(gate), None if up is None else as_rows(up)
    kernels.gated_activation_backward(*operands, *[*results, None, None][:3], activation)
    return results


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return [*backward(grads[0], saved[0], saved[1], settings[0], False), None][:2]


gated_activation = define_op(
    "gated_activation",
    "(Tensor gate, Tensor? up, int activation) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
    is_listed=True,
)
# Returns the gradients of `gate` and `up`. With `recomputes`, which needs `up`, it also returns the forward result.
backward = define_op(
    "gated_activation_backward",
    "(Tensor grad, Tensor gate, Tensor? up, int activation, bool recomputes) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
)

"""activation(gate) * up, or the activation alone. `up` has the shape and dtype of `gate`; a sigmoid has no kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS, RELU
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


def _backward_reference(grad: Tensor, gate: Tensor, up: Tensor | None, activation: int) -> list[Tensor]:
    grads = gradients_of(lambda gate, up: _reference(gate, up, activation), [gate, up], grad)
    return [x for x in grads if x is not None]


def _allocate_backward(grad: Tensor, gate: Tensor, up: Tensor | None, activation: int) -> list[Tensor]:
    return [new_empty(gate, gate.shape) for _ in range(1 if up is None else 2)]


def _launch_backward(grad: Tensor, gate: Tensor, up: Tensor | None, activation: int) -> list[Tensor]:
    results = _allocate_backward(grad, gate, up, activation)
    operands = as_rows(grad), as_rows(gate), None if up is None else as_rows(up)
    launch(kernels.gated_activation_backward, *operands, *[*results, None][:2], activation)
    return results


def _save(args: Sequence[Any], out: Tensor) -> Sequence[Tensor | None]:
    """A ReLU's result has the slopes of its input, and the next layer saves it anyway."""
    return (out, None) if args[1] is None and args[2] == RELU else args[:2]


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return [*backward(grads[0], saved[0], saved[1], settings[0]), None][:2]


gated_activation = define_op(
    "gated_activation",
    "(Tensor gate, Tensor? up, int activation) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    gradient=_gradient,
    save=_save,
    is_listed=True,
)
# Returns the gradients of `gate` and `up`.
backward = define_op(
    "gated_activation_backward",
    "(Tensor grad, Tensor gate, Tensor? up, int activation) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
)

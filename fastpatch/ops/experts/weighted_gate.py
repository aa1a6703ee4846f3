"""activation(gate) * up * the slot's routing weight, where gate and up are the halves of a sorted row.

With the weight applied here, the backward pass needs no result of the product that follows, which is far wider.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, Gradients, define_op, gradients_of
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened

GROUPED_TYPES = FLOAT_TYPES | {torch.int32}


def weighted(rows: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Sorted rows, each times the weight of its slot. `weights` has the shape of `order`."""
    return rows * weights.flatten().index_select(0, order.flatten())[:, None]


def gate_reference(product: Tensor, weights: Tensor, order: Tensor, activation: int) -> Tensor:
    gate, up = widened(product).chunk(2, 1)
    return weighted(ACTIVATIONS[activation](gate) * up, weights, order).to(product.dtype)


def _limit(product: Tensor, *_: Any) -> str | None:
    return None if product.dtype in HALF_TYPES and product.shape[1] % 16 == 0 else "this dtype and width"


def _allocate(product: Tensor, *_: Any) -> Tensor:
    return new_empty(product, (product.shape[0], product.shape[1] // 2))


def _launch(product: Tensor, weights: Tensor, order: Tensor, activation: int) -> Tensor:
    out = _allocate(product)
    launch(kernels.weighted_gate, packed(product), order, weights.contiguous(), None, out, None, activation)
    return out


def _backward_reference(product: Tensor, weights: Tensor, order: Tensor, grad: Tensor, activation: int) -> Gradients:
    return gradients_of(lambda x, w: gate_reference(x, w, order, activation), [product, weights], grad)


def _allocate_backward(product: Tensor, weights: Tensor, *_: Any) -> list[Tensor]:
    return [product.new_empty(product.shape), weights.new_empty(weights.shape)]


def _launch_backward(product: Tensor, weights: Tensor, order: Tensor, grad: Tensor, activation: int) -> list[Tensor]:
    results = _allocate_backward(product, weights)
    kernels.weighted_gate(packed(product), order, weights.contiguous(), packed(grad), *results, activation)
    return results


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: object) -> Gradients:
    return *_backward(*saved, grads[0], *settings), None


weighted_gate = define_op(
    "weighted_gate",
    "(Tensor product, Tensor weights, Tensor order, int activation) -> Tensor",
    reference=gate_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=GROUPED_TYPES,
    gradient=_gradient,
    limit=_limit,
    is_listed=True,
)
_backward = define_op(
    "weighted_gate_backward",
    "(Tensor product, Tensor weights, Tensor order, Tensor grad, int activation) -> Tensor[]",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
    dtypes=GROUPED_TYPES,
    limit=_limit,
)

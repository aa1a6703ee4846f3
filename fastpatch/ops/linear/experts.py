"""The products of a few rows with the experts that they chose, in one launch with the steps after them.

A pair is a row with one of its experts. Each expert is read in place, and once for up to eight pairs that chose it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.activation.activations import ACTIVATIONS, SILU
from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES, PLAIN_TENSORS, define_op
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import has_tensor_cores, kernels

MOST_ROWS, MOST_PAIRS = 16, 256


def takes_shape(shape: torch.Size) -> bool:
    """Of the experts' weight, in either layout."""
    is_small = shape.numel() > 0 and shape[1:].numel() < 2**30
    return len(shape) == 3 and is_small and all(size % 8 == 0 and size < 2**20 for size in shape[1:])


def takes_weight(weight: Tensor) -> bool:
    has_kernel = weight.is_cuda and weight.dtype in HALF_TYPES and has_tensor_cores(weight.get_device())
    has_reference = weight.is_cpu and weight.dtype in FLOAT_TYPES
    return (has_kernel or has_reference) and takes_shape(weight.shape) and weight.is_contiguous()


def takes(
    x: Tensor, index: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor | None, transposed: bool
) -> bool:
    """Whether these arguments of `expert_linear` fit each other and the kernel."""
    tensors = [y for y in (x, index, weight, bias, weights) if y is not None]
    if not (all(y.device == x.device and y.is_contiguous() for y in tensors) and takes_weight(weight)):
        return False
    inputs, outputs = weight.shape[1:] if transposed else weight.shape[:0:-1]
    return (
        (index.dim(), index.dtype, x.dtype) == (2, torch.int64, weight.dtype)
        and len(index) <= MOST_ROWS
        and 0 < index.numel() <= MOST_PAIRS
        and x.shape in ((len(index), inputs), (index.numel(), inputs))
        and (bias is None or (bias.shape, bias.dtype) == ((len(weight), outputs), x.dtype))
        and (weights is None or (weights.shape == index.shape and weights.dtype in FLOAT_TYPES))
        and all(type(y) not in PLAIN_TENSORS or is_packed(y) for y in (x, weight))  # a tracer's has no address
    )


class Gate(NamedTuple):
    """min(activation(min(gate, limit)), activated_limit) * (clamp(up, low, high) + offset)."""

    interleaved: bool = False  # whether gate and up are the even and odd columns, or else the two halves
    activation: int = SILU  # or a GELU
    sharpness: float = 1.0  # SILU is x * sigmoid(sharpness * x)
    limit: float = math.inf
    activated_limit: float = math.inf
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0

    def sides(self, product: Tensor) -> tuple[Tensor, ...]:
        return (product[:, ::2], product[:, 1::2]) if self.interleaved else product.split(product.shape[1] // 2, 1)

    def reference(self, product: Tensor) -> Tensor:
        gate, up = self.sides(product)
        gate = gate.clamp(max=self.limit)
        is_silu = self.activation == SILU
        activated = gate * (self.sharpness * gate).sigmoid() if is_silu else ACTIVATIONS[self.activation](gate)
        return activated.clamp(max=self.activated_limit) * (up.clamp(self.low, self.high) + self.offset)


@dataclass
class Products:
    """`expert_linear` into `out`. Later steps may be filled in, and `run` then writes every step's output."""

    x: Tensor
    index: Tensor
    weight: Tensor
    bias: Tensor | None
    weights: Tensor | None
    transposed: bool
    out: Tensor
    gate: Gate = field(default_factory=Gate)
    gated: Tensor | None = None  # [pairs, outputs / 2]; without `weights`, and for a multiple of 16 outputs
    residual: Tensor | None = None  # like `out`; with `weights`
    total: Tensor | None = None
    reads_early: bool = False  # whether the index and weight are older than the previous kernel, one of these too
    upcoming: Tensor | None = None  # the next product's experts, as many as these and of the same dtype

    def run(self) -> None:
        if self.x.is_cuda:
            product = self.x, self.index, self.reads_early, self.weight, self.transposed, self.bias, self.out
            kernels.expert_products(
                *product, self.upcoming, self.weights, self.residual, self.total, self.gated, *self.gate
            )
            return
        self.out.copy_(_reference(self.x, self.index, self.weight, self.bias, self.weights, self.transposed))
        if self.gated is not None:
            self.gated.copy_(self.gate.reference(self.out.float()))
        if self.total is not None and self.residual is not None:
            self.total.copy_(self.out + self.residual)


def _reference(x: Tensor, index: Tensor, weight: Tensor, bias: Any, weights: Any, transposed: bool) -> Tensor:
    exists = ((index >= 0) & (index < len(weight))).flatten()
    chosen = index.flatten() * exists
    matrices, rows = weight[chosen].float(), x.float().repeat_interleave(len(chosen) // len(x), 0)
    out = (rows[:, None] @ (matrices if transposed else matrices.mT))[:, 0]
    out = (out if bias is None else out + bias[chosen]).where(exists[:, None], 0)
    return (out if weights is None else (out.unflatten(0, index.shape) * weights[..., None]).sum(1)).to(x.dtype)


def result_shape(index: Tensor, weight: Tensor, weights: Tensor | None, transposed: bool) -> tuple[int, int]:
    return index.numel() if weights is None else len(index), weight.shape[2 if transposed else 1]


def _allocate(x: Tensor, index: Tensor, weight: Tensor, bias: Any, weights: Any, transposed: bool) -> Tensor:
    return x.new_empty(result_shape(index, weight, weights, transposed))


def _launch(*args: Any) -> Tensor:
    fields: tuple[Any, ...] = *args, (out := _allocate(*args))
    Products(*fields).run()
    return out


# `x` is [rows, inputs] or [pairs, inputs], and `index` [rows, slots]; a pair that is out of range gets zeros. `weight`
# is [experts, outputs, inputs], or transposed [experts, inputs, outputs], and `bias` [experts, outputs].
# Gives [pairs, outputs], or with `weights` of [rows, slots] each row's weighted sum.
expert_linear = define_op(
    "expert_linear",
    "(Tensor x, Tensor index, Tensor weight, Tensor? bias, Tensor? weights, bool transposed) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
    limit=lambda *args: None if takes(*args) else "these shapes and dtypes",
)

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
from fastpatch.ops.experts import weights as stored
from fastpatch.ops.linear.unpack import STORED_TYPES
from fastpatch.ops.linear.weights import Packed, Weight, data_of

MOST_ROWS, MOST_PAIRS = 64, 256
FEW_ROWS = 16


def beats_grouping(index: Tensor, weight: Weight, transposed: bool) -> bool:
    """Past a few rows it does only while few pairs share an expert, and not on transposed weights."""
    return len(index) <= FEW_ROWS or (not transposed and index.numel() <= 2 * len(weight))


def takes_shape(shape: tuple[int, ...]) -> bool:
    """Of the experts' weight, in either layout."""
    is_small = math.prod(shape) > 0 and math.prod(shape[1:]) < 2**30
    return len(shape) == 3 and is_small and all(size % 8 == 0 and size < 2**20 for size in shape[1:])


def takes_weight(weight: Weight, dtype: torch.dtype) -> bool:
    """For rows of this dtype."""
    data = data_of(weight)
    has_kernel = data.is_cuda and dtype in HALF_TYPES and has_tensor_cores(data.get_device())
    if not ((has_kernel or (data.is_cpu and dtype in FLOAT_TYPES)) and takes_shape(weight.shape)):
        return False
    if isinstance(weight, Packed):
        return not stored.packed_problem(weight, dtype)
    return weight.dtype is dtype and weight.is_contiguous()


def takes_layer(weight: Weight, bias: Tensor | None, transposed: bool, dtype: torch.dtype) -> bool:
    """The kernel applies the scale of a whole row last, so it cannot have a bias with that."""
    if not (is_taken := takes_weight(weight, dtype)) or bias is None:
        return is_taken
    outputs, inputs = stored.sizes_of(weight, transposed)
    has_row_scales = isinstance(weight, Packed) and weight.block[1] >= inputs
    return bias.shape == (len(weight), outputs) and bias.dtype in (dtype, torch.float32) and not has_row_scales


def takes(
    x: Tensor, index: Tensor, weight: Weight, bias: Tensor | None, weights: Tensor | None, transposed: bool
) -> bool:
    """Whether these arguments of `expert_linear` fit each other and the kernel."""
    data = data_of(weight)
    tensors = [y for y in (x, index, data, bias, weights) if y is not None]
    if any(y.device != x.device or not y.is_contiguous() for y in tensors):
        return False
    if not takes_layer(weight, bias, transposed, x.dtype):
        return False
    inputs = stored.sizes_of(weight, transposed)[1]
    return (
        (index.dim(), index.dtype) == (2, torch.int64)
        and len(index) <= MOST_ROWS
        and 0 < index.numel() <= MOST_PAIRS
        and x.shape in ((len(index), inputs), (index.numel(), inputs))
        and (weights is None or (weights.shape == index.shape and weights.dtype in FLOAT_TYPES))
        and all(type(y) not in PLAIN_TENSORS or is_packed(y) for y in (x, data))  # a tracer's has no address
    )


class Gate(NamedTuple):
    """min(activation(min(gate, limit)), activated_limit) * (clamp(up, low, high) + offset)."""

    interleaved: bool = False  # whether gate and up are the even and odd columns, or else the two halves
    activation: int = SILU  # or a GELU, or RELU
    sharpness: float = 1.0  # SILU is x * sigmoid(sharpness * x)
    limit: float = math.inf
    activated_limit: float = math.inf
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0

    def sides(self, product: Tensor) -> tuple[Tensor, ...]:
        return (product[:, ::2], product[:, 1::2]) if self.interleaved else product.split(product.shape[1] // 2, 1)

    def suits(self, weight: Weight, transposed: bool) -> bool:
        """Whether a kernel can apply it to the product with this weight. Swizzled outputs come only 16 in a row."""
        return stored.sizes_of(weight, transposed)[0] % 16 == 0 and (self.interleaved or not stored.is_swizzled(weight))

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
    weight: Weight
    bias: Tensor | None
    weights: Tensor | None
    transposed: bool
    out: Tensor
    gate: Gate = field(default_factory=Gate)
    gated: Tensor | None = None  # [pairs, outputs / 2]; without `weights`, and for a gate that suits the weight
    residual: Tensor | None = None  # like `out`; with `weights`
    total: Tensor | None = None
    reads_early: bool = False  # whether the index and weight are older than the previous kernel, one of these too
    upcoming: Tensor | None = None  # the data of the next product's experts, which are as many as these

    def run(self) -> None:
        if self.x.is_cuda:
            product = self.x, self.index, *stored.fields_of(self.weight, self.transposed), self.reads_early, self.bias
            after = self.upcoming, self.weights, self.residual, self.total, self.gated, tuple(self.gate)
            kernels.expert_products(*product, self.out, *after)
            return
        self.out.copy_(_product(self.x, self.index, self.weight, self.bias, self.weights, self.transposed))
        if self.gated is not None:
            self.gated.copy_(self.gate.reference(self.out.float()))
        if self.total is not None and self.residual is not None:
            self.total.copy_(self.out + self.residual)


def _product(x: Tensor, index: Tensor, weight: Weight, bias: Any, weights: Any, transposed: bool) -> Tensor:
    """It widens a few experts at a time, as each is far larger than all else."""
    exists = ((index >= 0) & (index < len(weight))).flatten()
    chosen = index.flatten() * exists
    rows, count = x.float().repeat_interleave(len(chosen) // len(x), 0), max(2**24 // math.prod(weight.shape[1:]), 1)
    parts = zip(rows.split(count), chosen.split(count), strict=True)
    out = torch.cat([y[:, None] @ stored.matrices_of(weight, own, transposed).float().mT for y, own in parts])[:, 0]
    out = (out if bias is None else out + bias[chosen]).where(exists[:, None], 0)
    return (out if weights is None else (out.unflatten(0, index.shape) * weights[..., None]).sum(1)).to(x.dtype)


def operands_of(x: Tensor, index: Tensor, bias: Any, weights: Any, *described: Any) -> tuple[Any, ...]:
    """The arguments of `expert_linear`, from those of its op."""
    weight, transposed = stored.from_arguments(*described)
    return x, index, weight, bias, weights, transposed


def _allocate(*args: Any) -> Tensor:
    x, index, weight, _, weights, transposed = operands_of(*args)
    return x.new_empty(index.numel() if weights is None else len(index), stored.sizes_of(weight, transposed)[0])


def _launch(*args: Any) -> Tensor:
    fields: tuple[Any, ...] = *operands_of(*args), (out := _allocate(*args))
    Products(*fields).run()
    return out


expert_product = define_op(
    "expert_linear",
    f"(Tensor x, Tensor index, Tensor? bias, Tensor? weights, {stored.SCHEMA}) -> Tensor",
    reference=lambda *args: _product(*operands_of(*args)),
    launch=_launch,
    allocate=_allocate,
    dtypes=STORED_TYPES | {torch.int64},
    limit=lambda *args: None if takes(*operands_of(*args)) else "these shapes and dtypes",
)


def expert_linear(
    x: Tensor, index: Tensor, weight: Weight, bias: Tensor | None, weights: Tensor | None, transposed: bool
) -> Tensor:
    """Gives [pairs, outputs], or with `weights` of [rows, slots] each row's weighted sum.

    `x` is [rows, inputs] or [pairs, inputs], and `index` [rows, slots]; a pair that is out of range gets zeros. `bias`
    is [experts, outputs].
    """
    return expert_product(x, index, bias, weights, *stored.as_arguments(weight, transposed))

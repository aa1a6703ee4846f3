"""Linear layers on the rows of a decode step, launched together with the steps before and after them.

`run` writes the output of every step that a `Matvec` has. In order, each optional:

    x -> `sandwich` -> `norm` -> each layer's product, `adapter` and `scaling` -> the epilogue -> the cache

Its tensors are contiguous matrices with the dtype and device of x; only a layer's three `out`s may have strided rows.
Weights of every kind are prefetched, so no kernel that is still running may write them.

Plain weights take up to 16 rows. Packed ones take hundreds: past a few, tiles of them run on tensor cores, and a second
kernel runs the steps after the product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.rope import rope
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.linear import weights
from fastpatch.ops.linear.packed_tiling import PackedShape, most_rows, packed_tiling
from fastpatch.ops.linear.weights import Packed, Weight
from fastpatch.ops.norm import norm_kernel

MOST_LAYERS, MOST_ROWS, MOST_RANK, MOST_UPCOMING = 4, 16, 256, 8
MOST_ADAPTED_ROWS = 8  # Past this, the launches of row_adapters.py are faster.
NONE, ADD, ACTIVATE, GATE, ROTATE = range(5)  # the kernel's Epilogue


class Norm(NamedTuple):
    """An RMS norm, or with `center` a layer norm, which alone may have a bias."""

    weight: Tensor
    out: Tensor
    eps: float
    offset: float
    rounding: int
    bias: Tensor | None = None
    center: bool = False


class Sandwich(NamedTuple):
    """The norm that closes a sublayer, as in Gemma: `total = residual + norm(x)`. The launch's own norm reads that."""

    norm: Norm
    residual: Tensor
    total: Tensor


class Adapter(NamedTuple):
    """LoRA: `out = the layer's out + scale * x @ down.T @ up.T`, summed in fp32 and rounded once."""

    down: Tensor  # [rank, inputs], fp32 or a half type
    up: Tensor  # [outputs, rank], of the same dtype
    scale: float
    out: Tensor


class Scaling(NamedTuple):
    """A constant factor on what a layer has given so far."""

    factor: float
    out: Tensor


class ByteRange(NamedTuple):
    data: Tensor  # starts on 16 bytes
    start: int
    size: int


@dataclass(eq=False)
class Layer:
    weight: Weight
    bias: Tensor | None
    out: Tensor
    result: Tensor | None = None  # where the epilogue writes; with a gate, only the first layer has one
    cache: Tensor | None = None  # [rows, heads, capacity, head_size]: takes the result, or else `last`
    adapter: Adapter | None = None
    scaling: Scaling | None = None

    @property
    def last(self) -> Tensor:
        """What the epilogue reads."""
        return (self.scaling or self.adapter or self).out

    def part(self, start: int, stop: int) -> "Layer":
        """The layer that gives these outputs alone, with no epilogue."""
        span, adapter, scaling = slice(start, stop), self.adapter, self.scaling
        return Layer(
            self.weight[span],
            None if self.bias is None else self.bias[span],
            self.out[:, span],
            adapter=adapter._replace(up=adapter.up[span], out=adapter.out[:, span]) if adapter else None,
            scaling=scaling._replace(out=scaling.out[:, span]) if scaling else None,
        )


def _is_dense(x: Tensor) -> bool:
    return is_packed(x) and 0 < min(x.shape, default=0) <= max(x.shape) < 2**26


def takes_operands(x: Tensor, *operands: Tensor | None) -> bool:
    """Whether the kernels take `x` as their input, with these other tensors, if it has few enough rows."""
    return (
        (not x.is_cuda or (x.dtype in FLOAT_TYPES and has_tensor_cores(x.get_device())))
        and x.dim() > 0
        and x.shape[-1] % 8 == 0
        and all(t is None or ((t.dtype, t.device) == (x.dtype, x.device) and _is_dense(t)) for t in (x, *operands))
    )


def takes(x: Tensor, *operands: Tensor | None) -> bool:
    """The same, for an `x` with few enough rows for any weight."""
    return takes_operands(x, *operands) and x.numel() <= MOST_ROWS * x.shape[-1]


def takes_weight(x: Tensor, weight: Weight) -> bool:
    rows = most_rows(x) if isinstance(weight, Packed) else MOST_ROWS
    return takes_operands(x) and x.numel() <= rows * x.shape[-1] and weights.is_readable(weight, x)


def takes_adapter(x: Tensor, weight: Weight, down: Tensor, up: Tensor) -> bool:
    return (
        len(x) <= MOST_ADAPTED_ROWS
        and down.dim() == up.dim() == 2
        and (len(up), down.shape[1]) == tuple(weight.shape)
        and len(down) == up.shape[1] <= MOST_RANK
        and down.dtype is up.dtype
        and down.dtype in FLOAT_TYPES
        and all(t.device == x.device and _is_dense(t) for t in (down, up))
    )


@dataclass
class Matvec:
    x: Tensor
    norm: Norm | None = None
    layers: list[Layer] = field(default_factory=list)  # whose weights are of one kind
    epilogue: int = NONE
    residual: Tensor | None = None
    activation: int = 0
    tables: tuple[Tensor, Tensor] | None = None  # cos and sin, [rows or 1, rotated]
    interleaved: bool = False
    head_size: int = 1  # of every layer, if any is rotated or cached; a multiple of the rotated features
    position: Tensor | None = None  # in the caches
    sandwich: Sandwich | None = None
    upcoming: Sequence[ByteRange] = ()  # of later launches' weights, which this one asks for in L2: only a hint

    @property
    def input(self) -> Tensor:
        """What the layers read."""
        return self.norm.out if self.norm else self.sandwich.total if self.sandwich else self.x

    def run(self) -> None:
        if self.x.is_cuda and self.layers and all(weights.is_readable(layer.weight, self.x) for layer in self.layers):
            self._launch()
        else:
            self._normalize()
            self._multiply()
            self._finish()

    def _launch(self) -> None:
        x, prologue, tiling = self.input, [], self._tiling()
        if not tiling and self._fuses_prologue():
            closing, *addition = self.sandwich or (None, None, None)
            x, prologue = self.x, [*_norm_fields(closing), *addition, *_norm_fields(self.norm)]
        else:
            self._normalize()
        first, epilogue, layers = self.layers[0].weight, self.epilogue, self.layers
        # Transposed weights are read for neighbouring outputs, which are not the pairs that these epilogues need.
        finishes_apart = weights.element_of(first).format == weights.TRANSPOSED and epilogue in (GATE, ROTATE)
        if finishes_apart:
            epilogue, layers = NONE, [replace(layer, result=None, cache=None) for layer in layers]
        kernels.matvec(
            x,
            prologue,
            [_layer_fields(layer) for layer in layers],
            *weights.element_of(first),
            tiling,
            epilogue,
            *(self.tables or (self.residual, None)),
            self.activation,
            self.interleaved,
            self.head_size,
            self.position,
            [list(upcoming) for upcoming in self.upcoming],
        )
        if finishes_apart:
            self._finish()

    def _tiling(self) -> tuple[Any, ...]:
        """Empty for the matrix-vector kernel."""
        x, first = self.x, self.layers[0].weight
        if not isinstance(first, Packed) or self._can_stage(len(x), 0):
            return ()
        widths = tuple(len(layer.weight) for layer in self.layers)
        shape = PackedShape(len(x), x.shape[1], widths, first.element.bits, is_bare=False)
        tiling = packed_tiling(shape, x.get_device())
        assert tiling
        return tiling.fields(x)

    def _fuses_prologue(self) -> bool:
        rows = 1 if any(layer.adapter for layer in self.layers) else len(self.x)
        operand_rows = 1 + (self.norm.bias is not None) if self.norm else 0
        if self.sandwich:
            if self.sandwich.norm.center:
                return False
            operand_rows += 1 + rows
        return operand_rows > 0 and self._can_stage(rows, operand_rows)

    def _can_stage(self, rows: int, operand_rows: int) -> bool:
        is_packed = isinstance(self.layers[0].weight, Packed)
        return kernels.matvec_can_stage(rows, operand_rows, self.x.shape[1], self.x.element_size(), is_packed)

    def _normalize(self) -> None:
        x, norm = self.x, self.norm
        if sandwich := self.sandwich:
            x = _normalize(x, sandwich.norm)
            if x.is_cuda and norm and not norm.center:
                settings = _norm_settings(norm, norm_kernel.ADD_BEFORE)
                kernels.norm(x, sandwich.residual, norm.weight, norm.bias, norm.out, sandwich.total, *settings)
                return
            x = torch.add(sandwich.residual, x, out=sandwich.total)
        if norm:
            _normalize(x, norm)

    def _multiply(self) -> None:
        x = self.input
        wide = torch.promote_types(x.dtype, torch.float32)
        for layer in self.layers:
            last = layer.out.copy_(F.linear(x, weights.dequantized(layer.weight, x.dtype), layer.bias))
            if adapter := layer.adapter:
                change = F.linear(F.linear(x.to(wide), adapter.down.to(wide)), adapter.up.to(wide))
                last = adapter.out.copy_(last + change * adapter.scale)
            if layer.scaling:
                layer.scaling.out.copy_(last * layer.scaling.factor)

    def _finish(self) -> None:
        for layer in self.layers:
            last = layer.last if layer.result is None else layer.result.copy_(self._finished(layer.last))
            if layer.cache is not None and self.position is not None:
                layer.cache.index_copy_(2, self.position.view(1), last.view(len(last), -1, 1, self.head_size))

    def _finished(self, out: Tensor) -> Tensor:
        if self.residual is not None:
            return out + self.residual
        if self.tables is None:
            return gated_activation(out, self.layers[1].last if self.epilogue == GATE else None, self.activation)
        heads, (cos, sin) = out.view(len(out), 1, -1, self.head_size), self.tables
        return rope(heads, heads, cos[:, None], sin[:, None], out.dtype, self.interleaved)[0].flatten(1)


def _layer_fields(layer: Layer) -> list[Any]:
    """The kernel's MatvecLayer."""
    adapter: tuple[Any, ...] = None, None, 0, 0.0, None, None
    if layer.adapter:
        down, up, scale, out = layer.adapter
        adapter = down, up, len(down), scale, out.new_empty(len(out), len(down), dtype=torch.float32), out
    product = *weights.weight_fields(layer.weight), len(layer.weight), layer.bias, layer.out
    return [*product, *adapter, *(layer.scaling or (1.0, None)), layer.result, layer.cache]


def _norm_fields(norm: Norm | None) -> tuple[Any, ...]:
    """The kernel's MatvecNorm."""
    if not norm:
        return None, None, None, 0.0, 0.0, False, False
    return norm.weight, norm.bias, norm.out, norm.eps, norm.offset, norm.rounding != norm_kernel.UNROUNDED, norm.center


def _norm_settings(norm: Norm, fusion: int = norm_kernel.ALONE) -> tuple[Any, ...]:
    return norm.eps, norm.offset, norm.rounding, norm.center, False, fusion, 0


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    settings = _norm_settings(norm)
    if x.is_cuda:
        kernels.norm(x, None, norm.weight, norm.bias, norm.out, None, *settings)
        return norm.out
    return norm.out.copy_(norm_kernel.norm(x, None, norm.weight, norm.bias, x.dtype, *settings))

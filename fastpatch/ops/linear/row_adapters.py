"""LoRA on the rows of a decode step, after the layers' own products. Which adapter a row has is data.

`adapt` gives `y + scale * dropout(x) @ down.T @ up.T` in the rows whose choice is `number`, and `y` in the others. With
no choices, it changes every row. The sums are in fp32, and are rounded once. A seed of zero turns dropout off.

An `Adaptation` does many such calls on one `x` in two launches, and a gate or a residual add after them. It reads the
adapters' weights early, so no kernel that is still running may write them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.precision import widened
from fastpatch.ops.dropout.masks import factors

MOST_LAYERS, MOST_ADAPTERS, NO_GATE = 3, 48, -1
_SLICE, _RANK_STEP = 2048, 16  # by which the kernels cut up their scratch memory


class RowAdapter(NamedTuple):
    """The arguments of `adapt` that follow `y`, `x` and the choices."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    seed: Tensor | None
    dropped_levels: int
    number: int
    scale: float


class AdaptedLayer(NamedTuple):
    product: Tensor
    adapters: tuple[RowAdapter, ...]  # If there are several, they have different numbers.
    out: Tensor


@dataclass
class Adaptation:
    """Its tensors are contiguous, and all but the residual are matrices."""

    x: Tensor
    choices: Tensor | None
    layers: list[AdaptedLayer]
    residual: Tensor | None = None  # for a single layer
    gate: int = NO_GATE  # the activation of the first of two layers, which then share their `out`
    is_input_ready: bool = False  # whether the launch ahead has waited for `x` before it lets this one start

    @property
    def has_epilogue(self) -> bool:
        return self.residual is not None or self.gate != NO_GATE

    def run(self) -> None:
        if self.x.is_cuda:
            self._launch()
            return
        results = [self._adapted(layer) for layer in self.layers]
        if self.gate != NO_GATE:
            results = [gated_activation(*results, self.gate)]
        for layer, result in zip(self.layers, results, strict=False):
            layer.out.copy_(result if self.residual is None else result + self.residual.view(result.shape))

    def _adapted(self, layer: AdaptedLayer) -> Tensor:
        y = layer.product
        for adapter in layer.adapters:
            y = _reference(y, self.x, self.choices, *adapter)
        return y

    def _launch(self) -> None:
        x, layers = self.x, self.layers
        ranks = sum(len(each.down) + -len(each.down) % _RANK_STEP for layer in layers for each in layer.adapters)
        hidden = x.new_empty(math.ceil(x.shape[1] / _SLICE), len(x), ranks, dtype=torch.float32)
        fields = [[y, out, y.shape[1], [[*each, len(each.down)] for each in adapters]] for y, adapters, out in layers]
        kernels.row_adapters(x, fields, self.choices, hidden, self.residual, self.gate, self.is_input_ready)


def limit(y: Tensor, x: Tensor, choices: Tensor | None, down: Tensor, up: Tensor, *_: Any) -> str | None:
    """Names what keeps the kernels from taking these arguments of `adapt`, or returns None."""
    if y.dtype is not x.dtype or down.dtype is not up.dtype or not {x.dtype, down.dtype} <= FLOAT_TYPES:
        return "mixed dtypes"
    if x.shape[1] % 8 or not (x.numel() and up.numel()) or any(t.device != x.device for t in (y, down, up)):
        return "these shapes or devices"
    is_dense = all(map(is_packed, (x, down, up))) and y.is_contiguous() and (choices is None or choices.is_contiguous())
    return None if is_dense else "strided operands"


def _reference(y: Tensor, x: Tensor, choices: Tensor | None, *settings: Any) -> Tensor:
    down, up, seed, dropped_levels, number, scale = settings
    x = widened(x)
    if seed is not None:
        x = x * torch.where(seed == 0, 1.0, factors(seed, number, dropped_levels, x.shape))
    with torch.autocast(x.device.type, enabled=False):
        adapted = (y + F.linear(F.linear(x, down.to(x.dtype)), up.to(x.dtype)) * scale).to(y.dtype)
    return adapted if choices is None else torch.where((choices == number)[:, None], adapted, y)


def _allocate(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


def _launch(y: Tensor, x: Tensor, choices: Tensor | None, *settings: Any) -> Tensor:
    Adaptation(x, choices, [AdaptedLayer(y, (RowAdapter(*settings),), out := _allocate(y))]).run()
    return out


adapt = define_op(
    "adapt",
    "(Tensor y, Tensor x, Tensor? choices, Tensor down, Tensor up, Tensor? seed, int dropped_levels, int number, "
    "float scale) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
    limit=limit,
    falls_back_by_design=lambda *_: True,
)

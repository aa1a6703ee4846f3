"""Linear layers on the few rows of a decode step, in one launch with the steps before and after them.

A `Matvec` is filled in step by step, and `run` then writes every step's output. Its tensors are contiguous matrices
of one dtype and device; only `Layer.out` may have strided rows. Weights are prefetched, so no kernel that is still
running may write them.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.rope import rope
from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.core.library import has_tensor_cores, kernels
from fastpatch.ops.norm import norm_kernel

MOST_LAYERS, MOST_ROWS = 3, 16
NONE, ADD, ACTIVATE, GATE, ROTATE = range(5)  # the kernel's Epilogue


class Norm(NamedTuple):
    """An RMS norm that is applied to x before the layers."""

    weight: Tensor
    out: Tensor
    eps: float
    offset: float
    rounding: int


@dataclass(eq=False)
class Layer:
    weight: Tensor
    bias: Tensor | None
    out: Tensor
    result: Tensor | None = None  # where the epilogue writes; with a gate, only the first layer has one
    cache: Tensor | None = None  # [rows, heads, capacity, head_size]: takes the result, or else `out`


def takes(x: Tensor, *operands: Tensor | None) -> bool:
    """Whether the kernel takes `x` as its input, with these other tensors. cuBLAS serves every other product."""
    return (
        (not x.is_cuda or (x.dtype in HALF_TYPES and has_tensor_cores(x.get_device())))
        and x.dim() > 0
        and 0 < x.numel() <= MOST_ROWS * x.shape[-1]
        and x.shape[-1] % 8 == 0
        and all(
            t is None
            or (
                (t.dtype, t.device) == (x.dtype, x.device)
                and t.is_contiguous()
                and t.data_ptr() % 16 == 0
                and 0 < min(t.shape, default=0) <= max(t.shape) < 2**26
            )
            for t in (x, *operands)
        )
    )


@dataclass
class Matvec:
    x: Tensor
    norm: Norm | None = None
    layers: list[Layer] = field(default_factory=list)
    epilogue: int = NONE
    residual: Tensor | None = None
    activation: int = 0
    tables: tuple[Tensor, Tensor] | None = None  # cos and sin, [rows or 1, rotated]
    interleaved: bool = False
    head_size: int = 1  # of every layer, if any is rotated or cached; a multiple of the rotated features
    position: Tensor | None = None  # in the caches

    def run(self) -> None:
        x, norm = self.x, self.norm
        if norm and not (self.layers and x.is_cuda and kernels.matvec_takes_norm(*x.shape)):
            x, norm = _normalize(x, norm), None
        if not x.is_cuda:
            self._reference(x)
        elif self.layers:
            prologue = (*norm[:4], norm.rounding != norm_kernel.UNROUNDED) if norm else (None, None, 0.0, 0.0, False)
            layers = [[layer.weight, layer.bias, layer.out, layer.result, layer.cache] for layer in self.layers]
            operands = self.tables or (self.residual, None)
            settings = self.activation, self.interleaved, self.head_size
            kernels.matvec(x, *prologue, layers, self.epilogue, *operands, *settings, self.position)

    def _reference(self, x: Tensor) -> None:
        for layer in self.layers:
            layer.out.copy_(F.linear(x, layer.weight, layer.bias))
        for layer in self.layers:
            last = layer.out if layer.result is None else layer.result.copy_(self._finished(layer.out))
            if layer.cache is not None and self.position is not None:
                layer.cache.index_copy_(2, self.position.view(1), last.view(len(x), -1, 1, self.head_size))

    def _finished(self, out: Tensor) -> Tensor:
        if self.residual is not None:
            return out + self.residual
        if self.tables is None:
            return gated_activation(out, self.layers[1].out if self.epilogue == GATE else None, self.activation)
        heads, (cos, sin) = out.view(len(out), 1, -1, self.head_size), self.tables
        return rope(heads, heads, cos[:, None], sin[:, None], out.dtype, self.interleaved)[0].flatten(1)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    settings: Any = *norm[2:], False, False, norm_kernel.ALONE, 0
    if x.is_cuda:
        kernels.norm(x, None, norm.weight, None, norm.out, None, *settings)
        return norm.out
    return norm.out.copy_(norm_kernel.norm(x, None, norm.weight, None, x.dtype, *settings))

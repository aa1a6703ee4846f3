"""What a linear layer's weight can be. Each description points at the model's own tensors, and copies none.

Like a tensor, each has a `shape` of [outputs, inputs] and a length, and can be sliced along its outputs. A plain
weight is just a tensor: contiguous, or the transpose of a matrix with dense rows, as in GPT-2's Conv1D.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES
from fastpatch.ops.core.layout import is_packed

PLAIN, TRANSPOSED, INT8, FLOAT8, FOUR_BIT = range(5)  # the kernel's WeightFormat
NESTED_BLOCK_SIZE = 256


@dataclass(frozen=True, eq=False)
class EightBit:
    """int8 or FP8 values times a scale for each output, as in torchao's weight-only formats."""

    data: Tensor  # [outputs, inputs], int8 or float8_e4m3fn
    scales: Tensor  # [outputs], of any float type and stride: expand a single scale

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, outputs: slice) -> "EightBit":
        return EightBit(self.data[outputs], self.scales[outputs])

    def dequantize(self) -> Tensor:
        return self.data.float() * self.scales.float()[:, None]

    def is_valid(self) -> bool:
        return (
            self.data.dtype in (torch.int8, torch.float8_e4m3fn)
            and self.data.shape[1] % 16 == 0
            and self.scales.dtype in FLOAT_TYPES
            and (self.scales.shape, self.scales.device) == (self.data.shape[:1], self.data.device)
        )


class Nested(NamedTuple):
    """Double quantisation: block i has the scale `code[scales[i]] * self.scales[i // 256] + offset`. All are fp32."""

    code: Tensor  # [256]
    scales: Tensor
    offset: Tensor  # one element


@dataclass(frozen=True, eq=False)
class FourBit:
    """Indices into a table of 16 values, times a scale for each block of the flattened matrix, as in bitsandbytes."""

    data: Tensor  # [outputs, inputs / 2], uint8, with the earlier weight in the high bits
    code: tuple[float, ...]
    block_size: int
    scales: Tensor  # [blocks], fp32, or uint8 if nested
    nested: Nested | None = None
    skipped: int = 0  # the weights before a slice, which `scales` still covers

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.data), 2 * self.data.shape[1]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, outputs: slice) -> "FourBit":
        skipped = self.skipped + outputs.indices(len(self))[0] * self.shape[1]
        return replace(self, data=self.data[outputs], skipped=skipped)

    def dequantize(self) -> Tensor:
        scales = self.scales
        if self.nested:
            outer = self.nested.scales.repeat_interleave(NESTED_BLOCK_SIZE)[: len(scales)]
            scales = self.nested.code[scales.int()] * outer + self.nested.offset.view(())
        indices = torch.stack([self.data >> 4, self.data & 15], -1).flatten().int()
        scales = scales.repeat_interleave(self.block_size)[self.skipped :][: len(indices)]
        return (scales.new_tensor(self.code)[indices] * scales).view(self.shape)

    def is_valid(self) -> bool:
        def holds(x: Tensor, dtype: torch.dtype, count: float) -> bool:
            is_flat = x.dim() <= 1 and x.is_contiguous()
            return (x.dtype, x.device) == (dtype, self.data.device) and is_flat and x.numel() >= count

        if self.block_size not in [32 << shift for shift in range(8)] or len(self.code) != 16:
            return False
        blocks = (self.skipped + 2 * self.data.numel()) / self.block_size
        nested_sizes = 256, len(self.scales) / NESTED_BLOCK_SIZE, 1
        return (
            self.data.dtype is torch.uint8
            and self.shape[1] % 64 == 0
            and (not self.nested or self.nested.code.data_ptr() % 16 == 0)
            and blocks * self.block_size < 2**35
            and holds(self.scales, torch.uint8 if self.nested else torch.float32, blocks)
            and all(holds(x, torch.float32, size) for x, size in zip(self.nested or (), nested_sizes, strict=False))
        )


Weight = Tensor | EightBit | FourBit


def data_of(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.data


def format_of(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return PLAIN if weight.is_contiguous() else TRANSPOSED
    if isinstance(weight, EightBit):
        return INT8 if weight.data.dtype is torch.int8 else FLOAT8
    return FOUR_BIT


def kind_of(weight: Weight) -> Hashable:
    """Weights can share a launch if this is equal."""
    return (weight.code, weight.block_size, not weight.nested) if isinstance(weight, FourBit) else format_of(weight)


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(dtype)


def is_readable(weight: Weight, x: Tensor) -> bool:
    """Whether the kernel can multiply `x` by this weight where it lies."""
    data = data_of(weight)
    if data.dim() != 2 or data.device != x.device or weight.shape[1] != x.shape[-1]:
        return False
    if not 0 < min(weight.shape) <= max(weight.shape) < 2**26:
        return False
    if format_of(weight) == TRANSPOSED:  # neighbouring outputs are read in pairs
        is_paired = len(data) % 2 == data.stride(1) % 2 == data.data_ptr() % (2 * data.element_size()) == 0
        return data.dtype is x.dtype and data.stride(0) == 1 and is_paired and data.stride(1) * data.shape[1] < 2**31
    is_typed = data.dtype is x.dtype if isinstance(weight, Tensor) else x.dtype in HALF_TYPES and weight.is_valid()
    return is_typed and is_packed(data)


def format_fields(weight: Weight) -> tuple[int, int, tuple[float, ...]]:
    """What the kernel takes once for all the weights of a launch: their format, block shift and code."""
    if isinstance(weight, FourBit):
        return FOUR_BIT, (weight.block_size // 32).bit_length() - 1, weight.code
    return format_of(weight), 0, ()


def weight_fields(weight: Weight) -> tuple[Any, ...]:
    """The kernel's MatvecWeight."""
    if isinstance(weight, Tensor):
        return weight, weight.stride(1), 0, None, None, None, None
    if isinstance(weight, EightBit):
        return weight.data.view(torch.uint8), weight.scales.stride(0), 0, weight.scales, None, None, None
    nested = weight.nested
    scales = (nested.scales, weight.scales, nested.code, nested.offset) if nested else (weight.scales, None, None, None)
    return weight.data, 0, weight.skipped // 32, *scales


def byte_range(weight: Weight) -> tuple[Tensor, int]:
    """A tensor that starts where the weight does, and how many bytes from there on are surely worth prefetching."""
    data = weight if isinstance(weight, Tensor) else weight.data.view(torch.uint8)
    is_dense = data.is_contiguous() or data.t().is_contiguous()
    return data, data.nbytes if is_dense and data.data_ptr() % 16 == 0 else 0

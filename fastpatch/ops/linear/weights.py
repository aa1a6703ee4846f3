"""What a linear layer's weight can be. A description points at the model's own tensors, and copies none.

A plain weight is just a tensor: contiguous, or the transpose of a matrix with dense rows, as in GPT-2's Conv1D. Every
quantised format is a `Packed`. Like a tensor, it has a `shape` of [outputs, inputs] and a length, and can be sliced.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES
from fastpatch.ops.core.layout import is_packed

PLAIN, TRANSPOSED, SIGNED, OFFSET, E4M3, HIGH_FIRST, LOW_FIRST = range(7)  # the kernels' WeightFormat
FLAT = 0  # as a block's height: the blocks are runs of the flattened matrix, and may go on into the next row
NESTED_BLOCK_SIZE = 256
_POWER_TYPES = torch.uint8, torch.float8_e8m0fnu  # a scale of 2 ** (byte - 127)
_FLOAT_SCALES, _POWER_SCALES, _NESTED_SCALES = range(3)  # the kernels' ScaleFormat
_WHOLE_ROW = 30  # as a shift, it takes every input to block 0


class Element(NamedTuple):
    """What a stored byte means. With a `code` it is two indices into those 16 values, in the order of its `format`."""

    format: int
    code: tuple[float, ...] = ()

    @property
    def bits(self) -> int:
        return 4 if self.code else 8

    def values_of(self, data: Tensor) -> Tensor:
        """In fp32, from bytes."""
        if self.format == OFFSET:
            return data.float() - 128
        if not self.code:
            return data.view(torch.int8 if self.format == SIGNED else torch.float8_e4m3fn).float()
        halves = [data >> 4, data & 15] if self.format == HIGH_FIRST else [data & 15, data >> 4]
        return data.new_tensor(self.code, dtype=torch.float32)[torch.stack(halves, -1).flatten(-2).int()]


INT8, FLOAT8 = Element(SIGNED), Element(E4M3)
# These two are as compressed-tensors packs them into int32 words: unsigned, and half their range too high.
UINT8, INT4 = Element(OFFSET), Element(LOW_FIRST, tuple(map(float, range(-8, 8))))
E2M1 = Element(LOW_FIRST, tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))


class Nested(NamedTuple):
    """Double quantisation: block i has the scale `code[scales[i]] * self.scales[i // 256] + offset`. All are fp32."""

    code: Tensor  # [256]
    scales: Tensor
    offset: Tensor  # one element


@dataclass(frozen=True, eq=False)
class Packed:
    """Each weight is `(its element - its block's zero point) * its block's scale * factor`.

    `data`, `scales` and `zeros` may all have a leading axis of experts, which an integer index removes.
    """

    data: Tensor  # [outputs, a row's bytes], or those bytes in any other dtype
    element: Element
    scales: Tensor  # [blocks down, blocks across], or [blocks] if FLAT; floats, e8m0, or uint8 indices if nested
    block: tuple[int, int]  # its outputs and inputs. The last in each direction may be cut short.
    zeros: Tensor | None = None  # int32 [outputs / 8, blocks across]: INT4 elements, eight outputs to a word
    nested: Nested | None = None
    factor: float = 1.0
    skipped: int = 0  # the outputs before a slice, which `scales` and `zeros` still cover

    @staticmethod
    def per_output(data: Tensor, scales: Tensor, factor: float = 1.0) -> "Packed":
        """An int8 or FP8 matrix with a single scale, or a vector with one for each output."""
        element, column = INT8 if data.dtype is torch.int8 else FLOAT8, scales.view(-1, 1)
        return Packed(data, element, column, (len(data) if len(column) == 1 else 1, data.shape[1]), factor=factor)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.data.shape
        return *leading, columns * self.data.element_size() * 8 // self.element.bits

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int | slice) -> "Packed":
        if self.data.dim() == 2:
            assert isinstance(index, slice)
            return replace(self, data=self.data[index], skipped=self.skipped + index.indices(len(self))[0])
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, data=self.data[index], scales=self.scales[index], zeros=zeros)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """This and `settings` are the description as an op takes it. `from_arguments` puts them together again."""
        return self.data, self.scales, self.zeros, *(self.nested or (None, None, None))

    @property
    def settings(self) -> tuple[Any, ...]:
        return *self.element, *self.block, self.factor, self.skipped

    @staticmethod
    def from_arguments(*arguments: Any) -> "Packed":
        data, scales, zeros, *nested, form, code, height, width, factor, skipped = arguments
        inner = None if nested[0] is None else Nested(*nested)
        return Packed(data, Element(form, tuple(code)), scales, (height, width), zeros, inner, factor, skipped)

    def dequantize(self) -> Tensor:
        """In fp32. No gradient reaches the scales."""
        values = self.element.values_of(self.data.detach().view(torch.uint8))
        if self.zeros is not None:
            by_block = self.zeros.mT.flatten().view(torch.uint8).unflatten(0, (*self.zeros.mT.shape[:-1], -1))
            values = values - self._spread(INT4.values_of(by_block).mT)
        scales = self.scales.detach()
        if self.nested:
            outer = self.nested.scales.repeat_interleave(NESTED_BLOCK_SIZE)[: len(scales)]
            scales = self.nested.code[scales.int()] * outer + self.nested.offset.view(())
        elif scales.dtype in _POWER_TYPES:
            scales = scales.view(torch.float8_e8m0fnu)
        return values * self._spread(scales.float() * self.factor)

    def _spread(self, by_block: Tensor) -> Tensor:
        """A value for each weight."""
        (height, width), (outputs, inputs) = self.block, self.shape[-2:]
        if height == FLAT:
            flat = by_block.repeat_interleave(width, -1)
            return flat[..., self.skipped * inputs :][..., : outputs * inputs].unflatten(-1, (outputs, inputs))
        rows = by_block.repeat_interleave(height, -2)[..., self.skipped :, :][..., :outputs, :]
        return rows if width >= inputs else rows.repeat_interleave(width, -1)[..., :inputs]

    def problem(self) -> str | None:
        """Names what keeps the kernels from reading it, or returns None. It does not look at addresses."""
        data, scales, (height, width) = self.data, self.scales, self.block
        if data.dim() not in (2, 3) or not data.is_contiguous() or not 0 < min(self.shape) <= max(self.shape) < 2**26:
            return "values that are not a contiguous matrix"
        *experts, outputs, inputs = self.shape
        outputs += self.skipped
        if inputs % (32 if self.element.code else 16) or outputs * inputs >= 2**35:
            return f"a weight of shape {self.shape}"
        if len(self.element.code) != (16 if self.element.format >= HIGH_FIRST else 0):
            return "a code that does not have 16 values"
        is_whole = height != FLAT and width >= inputs
        if height < 0 or not (is_whole or (width >= 32 and width.bit_count() == 1)):
            return f"blocks of {height} x {width}" if height else f"blocks of {width}"
        if any(x is not None and x.device != data.device for x in self.tensors):
            return "scales on another device"
        if height == FLAT:
            fits = scales.shape[:-1] == tuple(experts) and scales.dim() > 0 and inputs % 32 == 0
            fits = fits and scales.shape[-1] * width >= outputs * inputs
        else:
            fits = _covers(scales, experts, outputs / height, inputs / width)
        if not fits or (scales.shape[-1] > 1 and scales.stride(-1) != 1):
            return f"scales of shape {tuple(scales.shape)} and strides {scales.stride()} for a {self.shape} weight"
        if scales.dtype not in ((torch.uint8,) if self.nested else (*FLOAT_TYPES, *_POWER_TYPES)):
            return f"scales in {scales.dtype}"
        if (zeros := self.zeros) is not None:
            is_known = (self.element, height, zeros.dtype) == (INT4, 1, torch.int32)
            if not (is_known and scales.dtype in FLOAT_TYPES and _covers(zeros, experts, outputs / 8, inputs / width)):
                return "zero points other than int4's, packed along the outputs"
        if self.nested:
            sizes = zip(self.nested, (256, scales.numel() / NESTED_BLOCK_SIZE, 1), strict=True)
            fits = all(x.dtype is torch.float32 and x.is_contiguous() and x.numel() >= size for x, size in sizes)
            if not (fits and self.element.code and scales.dim() == self.nested.scales.dim() == 1):
                return "nested scales other than bitsandbytes'"
        return None

    def is_aligned(self) -> bool:
        return self.data.data_ptr() % 16 == 0 and not (self.nested and self.nested.code.data_ptr() % 16)

    def fields(self) -> tuple[Any, ...]:
        """The kernels' PackedWeight, for the first expert if there are several."""
        (height, width), inputs, scales = self.block, self.shape[-1], self.scales
        shift = _WHOLE_ROW if height != FLAT and width >= inputs else width.bit_length() - 1
        form = _NESTED_SCALES if self.nested else _POWER_SCALES if scales.dtype in _POWER_TYPES else _FLOAT_SCALES
        pitch = inputs if height == FLAT else scales.stride(-2)
        zeros = self.zeros, *((0, 0) if self.zeros is None else self.zeros.stride()[-2:])
        stored = (scales, None) if form == _FLOAT_SCALES else (self.nested and self.nested.scales, _as_bytes(scales))
        nested = (self.nested.code, self.nested.offset) if self.nested else (None, None)
        return _as_bytes(self.data), pitch, self.skipped, height, shift, form, *stored, *nested, *zeros, self.factor


# How an op's schema spells `Packed.tensors` and `Packed.settings`.
TENSORS_SCHEMA = (
    "Tensor data, Tensor scales, Tensor? zeros, Tensor? nested_code, Tensor? nested_scales, Tensor? nested_offset"
)
SETTINGS_SCHEMA = "int format, float[] code, int block_height, int block_width, float factor, int skipped"

Weight = Tensor | Packed


def _covers(x: Tensor, experts: list[int], down: float, across: float) -> bool:
    is_matrix = x.dim() == len(experts) + 2 and x.shape[:-2] == tuple(experts)
    return is_matrix and x.shape[-2] >= down and x.shape[-1] == math.ceil(across)


def _as_bytes(x: Tensor) -> Tensor:
    return x if x.dtype is torch.uint8 else x.view(torch.uint8)


def data_of(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.data


def element_of(weight: Weight) -> Element:
    return weight.element if isinstance(weight, Packed) else Element(PLAIN if weight.is_contiguous() else TRANSPOSED)


def kind_of(weight: Weight) -> Hashable:
    """Weights can share a launch if this is equal."""
    if isinstance(weight, Tensor):
        return element_of(weight)
    height, width = weight.block
    return weight.element, height == FLAT, width, weight.scales.dtype, not weight.nested, weight.zeros is None


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(dtype)


def is_readable(weight: Weight, x: Tensor) -> bool:
    """Whether the kernels can multiply `x` by this weight where it lies."""
    data = data_of(weight)
    if data.dim() != 2 or data.device != x.device or weight.shape[1] != x.shape[-1]:
        return False
    if isinstance(weight, Packed):
        return x.dtype in HALF_TYPES and not weight.problem() and weight.is_aligned()
    if data.dtype is not x.dtype or not 0 < min(weight.shape) <= max(weight.shape) < 2**26:
        return False
    if data.is_contiguous():
        return is_packed(data)
    # Neighbouring outputs of a transposed weight are read in pairs.
    is_paired = len(data) % 2 == data.stride(1) % 2 == data.data_ptr() % (2 * data.element_size()) == 0
    return data.stride(0) == 1 and is_paired and data.stride(1) * data.shape[1] < 2**31


def weight_fields(weight: Weight) -> tuple[Any, ...]:
    """The kernels' PackedWeight, of which a plain weight has only the first two fields."""
    if isinstance(weight, Packed):
        return weight.fields()
    return weight, weight.stride(1), 0, 0, 0, _FLOAT_SCALES, None, None, None, None, None, 0, 0, 1.0


def byte_range(weight: Weight) -> tuple[Tensor, int]:
    """A tensor that starts where the weight does, and how many bytes from there on are surely worth prefetching."""
    data = weight if isinstance(weight, Tensor) else _as_bytes(weight.data)
    is_dense = data.is_contiguous() or data.t().is_contiguous()
    return data, data.nbytes if is_dense and data.data_ptr() % 16 == 0 else 0

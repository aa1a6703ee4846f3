"""Where a view lies in its memory. A trace's tensors may share an address, so only their storages tell them apart."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.ops.core.operands import byte_span, storage_of


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Sizes and strides, with no axis of one element, and with neighbours merged where they can be."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        return axes

    def broadcast(self, shape: Sequence[int]) -> "Layout":
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Layout(tuple(shape), (*[0] * (len(shape) - len(self.shape)), *own), self.offset)


def layout_of(x: Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), int(x.storage_offset()))


def is_reshape_of(x: Any, y: Tensor) -> bool:
    """Whether `x` is a tensor with the very elements of `y`, in their order."""
    if not isinstance(x, Tensor) or storage_of(x) != storage_of(y):
        return False
    return (x.dtype, x.storage_offset(), layout_of(x).axes) == (y.dtype, y.storage_offset(), layout_of(y).axes)


def is_same_view(x: Any, y: Tensor) -> bool:
    return is_reshape_of(x, y) and x.shape == y.shape


def are_alike(*tensors: Any) -> bool:
    """Whether they are contiguous floats of one shape and dtype, as a kernel's addends must be."""
    are_plain = all(is_plain_float(x) and x.is_contiguous() for x in tensors)
    return are_plain and len({(x.shape, x.dtype) for x in tensors}) == 1


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def share_memory(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return any(storage_of(x) == storage_of(y) and overlap(byte_span(x), byte_span(y)) for x in some for y in others)


def columns(x: Tensor, matrix: Tensor) -> range | None:
    """The columns of `matrix` that `x` is a view of. Its rows are a batch, or the tokens of a batch of one."""
    if storage_of(x) != storage_of(matrix) or x.dtype is not matrix.dtype or not x.dim():
        return None
    if len(x) == 1 and len(matrix) > 1 and x.dim() > 2:
        x = x[0]
    start, width = x.storage_offset() - matrix.storage_offset(), math.prod(x.shape[1:])
    is_dense = len(x) == len(matrix) and x[0].is_contiguous() and (len(x) == 1 or x.stride(0) == matrix.stride(0))
    return range(start, start + width) if is_dense and 0 <= start < start + width <= matrix.shape[1] else None

"""An operator that has been put off, and the ways in which a rule can look back through such operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.core.operands import storage_of

aten = torch.ops.aten
CASTS = (aten._to_copy.default, aten.clone.default)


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


@dataclass(eq=False)
class Step:
    """`func(*args)`. An operand that was put off too is a View, so a step keeps no such memory alive."""

    func: Any
    args: tuple[Any, ...]
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    into: Callable[..., object] | None  # `func` with an `out` keyword, which saves a copy
    is_pointwise: bool  # whether a program can hold it
    # Set if the step is held. It takes the Launches, the result and the `args`, and says if a launch will write that.
    join: Callable[..., bool] | None = None
    depth: int = field(init=False)
    sources: dict[int, Tensor] = field(init=False)  # by id, the tensors that it reads, through other steps too
    reads: frozenset[int] = field(init=False)  # their storages

    def __post_init__(self) -> None:
        operands = [x for arg in self.args for x in (arg if isinstance(arg, list) else [arg])]
        earlier = [x.step for x in operands if isinstance(x, View)]
        self.depth = 1 + max((step.depth for step in earlier), default=0)
        self.sources = {id(x): x for x in operands if isinstance(x, Tensor)}
        for step in earlier:
            self.sources |= step.sources
        self.reads = frozenset(map(storage_of, self.sources.values()))

    def result_in(self, storage: torch.UntypedStorage) -> Tensor:
        """The tensor that it is to write."""
        with torch._C._DisableTorchDispatch():
            return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, 0, *self.layout[:2])


@dataclass(frozen=True, eq=False)
class View:
    """Of the result of a step."""

    step: Step
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.step.dtype

    def whole(self) -> Step | None:
        """The step, if this is its result or a reshape of it."""
        return self.step if (self.layout.offset, self.layout.axes) == (0, self.step.layout.axes) else None

    def of_operand(self, x: "Operand") -> "Operand | None":
        """The same view of an operand of a pointwise step, if that is laid out like the result."""
        own = layout_of(x)
        if (own.shape, own.axes) != (self.step.layout.shape, self.step.layout.axes):
            return None
        layout = self.layout._replace(offset=own.offset + self.layout.offset)
        return View(x.step, layout) if isinstance(x, View) else x.as_strided(*layout)


Operand = Tensor | View


def layout_of(x: Operand) -> Layout:
    return x.layout if isinstance(x, View) else Layout(tuple(x.shape), x.stride(), int(x.storage_offset()))


def made_by(x: Any, *funcs: Any) -> Step | None:
    """The step of which `x` is the whole result, if it is one of these operators."""
    step = x.whole() if isinstance(x, View) else None
    return step if step and step.func in funcs else None


def uncast(x: Any) -> Any:
    """`x` before any copies, and casts among fp32 and the half types."""
    while isinstance(x, View) and x.step.func in CASTS and {x.dtype, x.step.args[0].dtype} <= FLOAT_TYPES:
        if (source := x.of_operand(x.step.args[0])) is None:
            break
        x = source
    return x


def is_plain_cast(x: Tensor, device: Any = None, layout: Any = None, memory_format: Any = None, **options: Any) -> bool:
    """Whether `_to_copy` with these keywords changes nothing but the dtype."""
    is_in_place = device in (None, x.device) and layout in (None, torch.strided) and not options.get("pin_memory")
    return is_in_place and memory_format in (None, torch.preserve_format)

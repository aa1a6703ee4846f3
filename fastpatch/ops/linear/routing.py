"""A router's operators from its logits to the chosen experts and their weights, in one launch.

Routers come in too many forms for a kernel each. Unlike a pointwise program's, an instruction here makes a vector for
each row, so it can reduce and rank. It computes in fp32, and rounds to its dtype.
"""

import enum
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.library import kernels
from fastpatch.ops.pointwise.program import TooLong

MOST_ROWS, MOST_WIDTH = 64, 1024
_MOST_LENGTH, _MOST_VALUES = 40, 9 * MOST_WIDTH  # a row's values stay in shared memory
_DTYPES = {torch.float32: 0, torch.bool: 0, torch.float16: 1, torch.bfloat16: 2, torch.int64: 4}  # the kernels' DType


class RowOp(enum.IntEnum):
    """The kernel's RowOp. Those before LOAD work on single elements."""

    COPY, FILL, ADD, MULTIPLY, DIVIDE, CLAMP, NOT, FILL_WHERE, SIGMOID = range(9)
    LOAD, STORE, SOFTMAX, SUM, TOP, GATHER, SCATTER, PREFETCH = range(9, 17)


class Instruction(NamedTuple):
    op: RowOp
    dtype: torch.dtype
    width: int  # of the result
    a: int | None = None  # the number of an earlier instruction. If its result is narrower, each element is repeated.
    b: int | None = None  # likewise; without one, it is `low`
    low: float = 0.0
    high: float = 0.0
    segment: int = 1  # how many neighbours in `a` belong together. A softmax takes a whole row.
    data: Tensor | None = (
        None  # contiguous; for LOAD, one row may serve all. PREFETCH has the experts that `a` chooses.
    )


@dataclass(eq=False)
class Routing:
    rows: int
    instructions: list[Instruction] = field(default_factory=list)

    def emit(self, *fields: Any, **named: Any) -> int:
        """Gives the number of the new instruction."""
        new, earlier = Instruction(*fields, **named), self.instructions
        if new.width > MOST_WIDTH or len(earlier) == _MOST_LENGTH:
            raise TooLong
        if new.width + sum(x.width for x in earlier) > _MOST_VALUES:
            raise TooLong
        earlier.append(new)
        return len(earlier) - 1

    def run(self) -> None:
        anchor = next(x.data for x in self.instructions if x.data is not None)
        if anchor.is_cuda:
            kernels.route(anchor, self.rows, self._encoded())
        else:
            self.reference()

    def _encoded(self) -> bytes:
        code, start = b"", 0
        places: dict[int | None, tuple[int, int]] = {None: (0, 0)}
        for number, (op, dtype, width, a, b, low, high, segment, data) in enumerate(self.instructions):
            places[number], start = (start, width), start + width
            pitch = 0
            if data is not None and op is RowOp.PREFETCH:
                segment, pitch = len(data), data.nbytes // len(data)
            elif data is not None and data.numel() != width:
                pitch = data.numel() // self.rows
            integers = op, _DTYPES[dtype], *places[number], *places[a], *places[b], segment, pitch
            floats = *(places[x][1] / max(width, 1) for x in (a, b)), low, high
            code += struct.pack("10i4fq", *integers, *floats, 0 if data is None else data.data_ptr())
        return code

    def reference(self) -> None:
        results: list[Any] = []
        for x in self.instructions:
            a, b = (None if number is None else results[number] for number in (x.a, x.b))
            if x.data is None:
                result = (_of_elements if x.op < RowOp.LOAD else _of_segments)(x, a, b)
                results.append(result.to(x.dtype).float().expand(self.rows, -1))
            elif x.op is RowOp.LOAD:
                results.append(x.data.view(-1, x.width).float().expand(self.rows, -1))
            else:
                results.append(x.data.view(self.rows, -1).copy_(a) if x.op is RowOp.STORE and a is not None else None)


def _of_elements(x: Instruction, *operands: Any) -> Tensor:
    number = torch.full((1, x.width), x.low, dtype=torch.float32, device="cpu")
    a, b = (number if y is None else y.repeat_interleave(x.width // y.shape[1], 1) for y in operands)
    formulas: dict[RowOp, Callable[[], Tensor]] = {
        RowOp.COPY: lambda: a,
        RowOp.FILL: lambda: number,
        RowOp.ADD: lambda: a + b,
        RowOp.MULTIPLY: lambda: a * b,
        RowOp.DIVIDE: lambda: a / b,
        RowOp.CLAMP: lambda: a.clamp(x.low, x.high),
        RowOp.NOT: lambda: a == 0,
        RowOp.FILL_WHERE: lambda: a.masked_fill(b != 0, x.low),
        RowOp.SIGMOID: lambda: 1 / (1 + (-a).exp()),
    }
    return formulas[x.op]()


def _of_segments(x: Instruction, a: Any, b: Any) -> Tensor:
    a = a.unflatten(1, (-1, x.segment))
    each = x.width // a.shape[1]
    formulas: dict[RowOp, Callable[[], Tensor]] = {
        RowOp.SOFTMAX: lambda: a.softmax(2),
        RowOp.SUM: lambda: a.sum(2),
        RowOp.TOP: lambda: a.argsort(dim=2, descending=True, stable=True)[..., :each],  # as CUDA's topk breaks ties
        RowOp.GATHER: lambda: a.gather(2, b.long().reshape(len(a), -1, each)),
        RowOp.SCATTER: lambda: a.scatter(2, b.long()[:, None], x.low),
    }
    return formulas[x.op]().flatten(1)

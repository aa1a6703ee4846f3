"""Turns a node, and the nodes that it builds on, into a pointwise program. It rounds wherever torch's kernels round."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.pointwise.program import Op, Program, Register, TooLong, Value
from fastpatch.programs.decode import pointwise_shapes as pointwise
from fastpatch.programs.decode.trace import Node
from fastpatch.programs.decode.views import Layout, dense_strides, layout_of

INT, FLOAT = torch.int64, torch.float32
_OPS = {
    **{"add": Op.ADD, "sub": Op.SUBTRACT, "rsub": Op.SUBTRACT, "mul": Op.MULTIPLY, "div": Op.DIVIDE},
    **{"lt": Op.LESS, "gt": Op.LESS, "le": Op.LESS_EQUAL, "ge": Op.LESS_EQUAL, "eq": Op.EQUAL, "ne": Op.EQUAL},
    **{"bitwise_and": Op.AND, "bitwise_or": Op.OR, "bitwise_xor": Op.XOR},
}
_SWAPPED = ("rsub", "gt", "ge")


def program_for(node: Node, inlined: Mapping[int, Node]) -> Program | None:
    """It computes the results of the `inlined` nodes, given by storage, and loads any other. None if it is too long."""
    program = Program(node.result)
    try:
        program.store(_Lowering(program, inlined).result(node, program.element))
    except TooLong:
        return None
    return program


class _Lowering:
    """An `index` is the place of an element in a contiguous tensor."""

    def __init__(self, program: Program, inlined: Mapping[int, Node]) -> None:
        self._program, self._emit, self._inlined = program, program.emit, inlined
        self._results: dict[tuple[Node, Value], Value] = {}

    def result(self, node: Node, index: Value) -> Value:
        if (node, index) not in self._results:
            self._results[node, index] = self._lowered(node, index)
        return self._results[node, index]

    def _lowered(self, node: Node, index: Value) -> Value:
        (name, args), shape, dtype = pointwise.as_computed(node), node.result.shape, node.result.dtype

        def read(x: Any, dtype: torch.dtype = dtype) -> Value:
            if not isinstance(x, Tensor):
                return self._number(x, dtype)
            return self._cast(self._at(x, self._offset(layout_of(x).broadcast(shape), index)), x.dtype, dtype)

        if name == "arange":
            return self._multiply_add(index, range(*args).step, range(*args).start)
        if name in pointwise.LOOKUPS:
            return self._looked_up(name, node, index)
        if name == "cat":
            return self._joined(node, index)
        if name == "repeat":
            own = layout_of(args[0])
            sizes = tuple(x for pair in zip(args[1], own.shape, strict=True) for x in pair)
            return self._at(args[0], self._offset(Layout(sizes, tuple(x for s in own.strides for x in (0, s))), index))
        if name in ("_to_copy", "clone", "full"):
            return read(args[-1])
        if name == "where":
            return self._emit(Op.SELECT, dtype, read(args[0], torch.bool), read(args[1]), read(args[2]))
        if name == "masked_fill":
            return self._emit(Op.SELECT, dtype, read(args[1], torch.bool), read(args[2]), read(args[0]))
        if name == "clamp":
            value = read(args[0])
            for op, bound in zip((Op.MAXIMUM, Op.MINIMUM), args[1:], strict=False):
                value = value if bound is None else self._emit(op, dtype, value, read(bound))
            return value
        if name == "isinf":
            value = read(args[0], FLOAT)
            return self._emit(Op.OR, INT, *(self._emit(Op.EQUAL, FLOAT, value, x) for x in (math.inf, -math.inf)))
        if name in pointwise.COMPARISONS:
            common = pointwise.common_dtype(*args)
            return self._binary(name, common, read(args[0], common), read(args[1], common))
        if name in pointwise.ARITHMETIC | pointwise.BITWISE:
            wide = FLOAT if dtype.is_floating_point else dtype  # for a number, which is not rounded
            a, b = (read(x) if isinstance(x, Tensor) else read(x, wide) for x in args)
            return self._binary(name, dtype, a, b)
        return self._unary(name, dtype, read(args[0]), *args[1:])

    def _binary(self, name: str, dtype: torch.dtype, a: Value, b: Value) -> Value:
        result = self._emit(_OPS.get(name) or Op[name.upper()], dtype, *((b, a) if name in _SWAPPED else (a, b)))
        return self._emit(Op.XOR, INT, result, 1) if name == "ne" else result

    def _unary(self, name: str, dtype: torch.dtype, x: Value, beta: float = 1, threshold: float = 20) -> Value:
        emit = self._emit
        if name == "neg":
            return emit(Op.MULTIPLY, dtype, x, -1 if dtype is INT else -1.0)
        if name == "bitwise_not":
            return emit(Op.XOR, INT, x, -1 if dtype is INT else 1)
        if name in ("sigmoid", "silu"):
            divisor = emit(Op.ADD, FLOAT, emit(Op.EXP, FLOAT, emit(Op.MULTIPLY, FLOAT, x, -1.0)), 1.0)
            return emit(Op.DIVIDE, dtype, x if name == "silu" else 1.0, divisor)
        if name == "softplus":
            scaled = emit(Op.MULTIPLY, FLOAT, x, float(beta))
            curved = emit(Op.DIVIDE, dtype, emit(Op.LOG1P, FLOAT, emit(Op.EXP, FLOAT, scaled)), float(beta))
            return emit(Op.SELECT, dtype, emit(Op.LESS, FLOAT, float(threshold), scaled), x, curved)
        return emit(Op[name.upper()], dtype, x)

    def _number(self, x: float, dtype: torch.dtype) -> Value:
        if dtype in HALF_TYPES:
            return self._emit(Op.COPY, dtype, float(x))
        return float(x) if dtype is FLOAT else int(x if dtype is INT else bool(x))

    def _cast(self, x: Value, source: torch.dtype, target: torch.dtype) -> Value:
        if source is target or (source, target) == (torch.bool, INT) or (source in HALF_TYPES and target is FLOAT):
            return x
        if target is torch.bool:
            return self._binary("ne", source, x, 0 if source is INT else 0.0)
        if target is INT:
            return self._emit(Op.TO_INTEGER, INT, x)
        return self._emit(Op.COPY if source.is_floating_point else Op.TO_FLOAT, target, x)

    def _at(self, x: Tensor, offset: Value) -> Value:
        """The value that lies `offset` elements after the first of `x`."""
        if maker := self._inlined.get(storage_of(x)):
            return self.result(maker, self._multiply_add(offset, 1, int(x.storage_offset())))
        return self._program.load(x, offset)

    def _multiply_add(self, a: Value, factor: int, b: Value) -> Value:
        if isinstance(a, int | float):
            if isinstance(b, int | float):
                return a * factor + b
            return self._multiply_add(b, 1, a * factor)
        if factor == 1 and not isinstance(b, Register):
            return self._emit(Op.ADD, INT, a, b) if b else a
        return self._emit(Op.MULTIPLY_ADD, INT, a, b, constant=factor) if b else self._emit(Op.MULTIPLY, INT, a, factor)

    def _offset(self, layout: Layout, index: Value) -> Value:
        """How far from the first the element of a layout lies."""
        offset: Value = 0
        axes = layout.axes
        for (size, stride), inner in zip(axes, dense_strides([size for size, _ in axes]), strict=True):
            if stride and isinstance(index, Register):
                coordinate = index if len(axes) == 1 else self._program.coordinate(index, inner, size)
                offset = self._multiply_add(coordinate, stride, offset)
            elif not isinstance(index, Register):
                offset = self._multiply_add(index // inner % size, stride, offset)
        return offset

    def _looked_up(self, name: str, node: Node, index: Value) -> Value:
        table, shape = layout_of(node.args[0]), tuple(node.result.shape)
        first, indices = pointwise.lookup_of(name, node.args)
        after = table.strides[first + len(indices) :]
        chosen = shape[first : len(shape) - len(after)]
        offset = self._offset(Layout(shape, (*table.strides[:first], *[0] * len(chosen), *after)), index)
        for axis, x in enumerate(indices, first):
            strides = (*[0] * first, *layout_of(x).broadcast(chosen).strides, *[0] * len(after))
            place, size = self._at(x, self._offset(Layout(shape, strides), index)), table.shape[axis]
            if name == "index":  # counts from the end if negative
                place = self._multiply_add(self._emit(Op.LESS, INT, place, 0), size, place)
            offset = self._multiply_add(self._emit(Op.CHECK, INT, place, constant=size), table.strides[axis], offset)
        return self._at(node.args[0], offset)

    def _joined(self, node: Node, index: Value) -> Value:
        """Every part is read, each within its bounds, and one is chosen."""
        shape = tuple(node.result.shape)
        axis = (node.args[1] if len(node.args) > 1 else 0) % len(shape)
        along = self._offset(Layout(shape, tuple(int(i == axis) for i in range(len(shape)))), index)
        result: Value = 0
        start = 0
        for part in node.args[0]:
            strides, size = layout_of(part).strides, part.shape[axis]
            place = self._emit(Op.MAXIMUM, INT, self._multiply_add(along, 1, -start), 0) if start else along
            if start + size < shape[axis]:
                place = self._emit(Op.MINIMUM, INT, place, size - 1)
            offset = self._offset(Layout(shape, (*strides[:axis], 0, *strides[axis + 1 :])), index)
            value = self._at(part, self._multiply_add(place, strides[axis], offset))
            is_earlier = self._emit(Op.LESS, INT, along, start) if start else None
            result = self._emit(Op.SELECT, node.result.dtype, is_earlier, result, value) if is_earlier else value
            start += size
        return result

"""Turns a router's nodes into the instructions of one launch."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES
from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.linear.routing import Routing, RowOp
from fastpatch.ops.pointwise.program import TooLong
from fastpatch.programs.decode.pointwise_shapes import as_computed
from fastpatch.programs.decode.trace import Node
from fastpatch.programs.decode.views import is_reshape_of, layout_of

_ARITHMETIC = {"add": RowOp.ADD, "mul": RowOp.MULTIPLY, "div": RowOp.DIVIDE}


class _Unfit(Exception):
    pass


def _number(x: Any, missing: float = 0.0) -> float:
    if x is not None and (type(x) not in (int, float) or math.isnan(x)):
        raise _Unfit
    return ctypes.c_float(missing if x is None else x).value


class RoutingProgram:
    """Every tensor is cut into `rows` equal parts, but for one that serves all of them, which has a single part."""

    def __init__(self, rows: int, inlined: Mapping[int, Node]) -> None:
        """It computes the results of the `inlined` nodes, given by storage, and loads any other."""
        self.routing, self._inlined = Routing(rows), inlined
        self._emit = self.routing.emit
        self._known: dict[Any, int] = {}

    def computes(self, node: Node) -> bool:
        try:
            self._result(node, self.routing.rows)
        except (_Unfit, TooLong):
            return False
        return True

    def stores(self, node: Node, experts: Tensor | None = None) -> bool:
        """Has the launch write a node's result, if it can. That may be a choice among `experts`, soon to be read."""
        length, out = len(self.routing.instructions), node.result
        try:
            if out.dtype is torch.bool:
                raise _Unfit
            result = self._result(node, self.routing.rows)
            if experts is not None:
                self._emit(RowOp.PREFETCH, torch.float32, 0, result, data=experts)
            self._emit(RowOp.STORE, out.dtype, 0, result, data=out)
        except (_Unfit, TooLong):
            del self.routing.instructions[length:]
            self._known = {key: number for key, number in self._known.items() if number < length}
            return False
        return True

    def _result(self, node: Node, parts: int) -> int:
        if (node, parts) not in self._known:
            width, rest = divmod(node.result.numel(), parts)
            if rest:
                raise _Unfit
            lower = self._of_segments if isinstance(node.function, RowOp) else self._of_elements
            self._known[node, parts] = lower(node, parts, width)
        return self._known[node, parts]

    def _whole(self, x: Tensor, parts: int) -> int:
        """A contiguous operand."""
        if x.numel() % parts or not x.is_contiguous():
            raise _Unfit
        if maker := self._inlined.get(storage_of(x)):
            if not is_reshape_of(x, maker.result):
                raise _Unfit
            return self._result(maker, parts)
        if x.dtype not in (*FLOAT_TYPES, torch.int64):
            raise _Unfit
        if (key := (storage_of(x), x.storage_offset(), x.dtype, x.numel(), parts)) not in self._known:
            self._known[key] = self._emit(RowOp.LOAD, x.dtype, x.numel() // parts, data=x)
        return self._known[key]

    def _broadcast(self, x: Any, node: Node, parts: int) -> int:
        """An operand of a pointwise node. It may repeat each of its elements, and may be the same in every part."""
        if not isinstance(x, Tensor) or x.dtype is torch.int64:
            raise _Unfit
        layout = layout_of(x).broadcast(node.result.shape)
        axes = layout.axes
        if axes and not axes[-1][1]:
            axes.pop()
        if not axes or axes[0] == (parts, 0):
            axes, parts = axes[1:], 1
        if len(axes) > 1:
            raise _Unfit
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        return self._whole(x.as_strided(shape, strides), parts)

    def _of_elements(self, node: Node, parts: int, width: int) -> int:
        (name, args), dtype = as_computed(node), node.result.dtype
        if dtype is torch.int64:
            raise _Unfit

        def emit(op: RowOp, *operands: Any, **numbers: Any) -> int:
            return self._emit(op, dtype, width, *(self._broadcast(x, node, parts) for x in operands), **numbers)

        if name in ("_to_copy", "clone"):
            if dtype is torch.bool:
                return self._emit(RowOp.NOT, dtype, width, emit(RowOp.NOT, args[0]))
            source = self._broadcast(args[0], node, parts)
            is_same = dtype in (args[0].dtype, torch.float32) and self.routing.instructions[source].width == width
            return source if is_same else self._emit(RowOp.COPY, dtype, width, source)
        if name == "bitwise_not":
            return emit(RowOp.NOT, args[0])
        if dtype is torch.bool:
            raise _Unfit
        if name == "full":
            return emit(RowOp.FILL, low=_number(args[1]))
        if name == "sigmoid":
            return emit(RowOp.SIGMOID, args[0])
        if name == "masked_fill":
            return emit(RowOp.FILL_WHERE, *args[:2], low=_number(args[2]))
        if name == "clamp":
            low, high = (*args[1:], None, None)[:2]
            return emit(RowOp.CLAMP, args[0], low=_number(low, -math.inf), high=_number(high, math.inf))
        if name in _ARITHMETIC and not isinstance(args[1], Tensor):
            return emit(_ARITHMETIC[name], args[0], low=_number(args[1]))
        if name in _ARITHMETIC and (dtype not in HALF_TYPES or all(getattr(x, "dtype", None) is dtype for x in args)):
            return emit(_ARITHMETIC[name], *args)
        top = name == "index" and len(args[0].shape) == 1 and self._inlined.get(storage_of(args[1][0]))
        if top and top.function is RowOp.TOP and top.args[0].shape[-1] <= args[0].shape[0]:
            table, index = self._whole(args[0], 1), self._whole(args[1][0], parts)
            return self._emit(RowOp.GATHER, dtype, width, table, index, segment=args[0].shape[0])
        raise _Unfit

    def _of_segments(self, node: Node, parts: int, width: int) -> int:
        """The operands are a tensor, perhaps an index into its last axis, and perhaps a number."""
        x, (index, number) = node.args[0], (*node.args[1:], None, None)[:2]
        segments, rest = divmod(math.prod(x.shape[:-1]), parts)
        if rest or (segments > 1 and node.function in (RowOp.SOFTMAX, RowOp.SCATTER)):
            raise _Unfit
        a, b = self._whole(x, parts), None if index is None else self._whole(index, parts)
        return self._emit(node.function, node.result.dtype, width, a, b, _number(number), segment=x.shape[-1])

"""Turns a router's pending steps into the instructions of one launch."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion.pointwise import name_of
from fastpatch.graphs.fusion.steps import Operand, Step, View, layout_of, made_by
from fastpatch.ops.core.dispatch import FLOAT_TYPES, HALF_TYPES
from fastpatch.ops.linear.routing import Routing, RowOp
from fastpatch.ops.pointwise.program import TooLong

_ARITHMETIC = {"add": RowOp.ADD, "mul": RowOp.MULTIPLY, "div": RowOp.DIVIDE}


class _Unfit(Exception):
    pass


def _number(x: Any, missing: float = 0.0) -> float:
    if x is not None and (type(x) not in (int, float) or math.isnan(x)):
        raise _Unfit
    return ctypes.c_float(missing if x is None else x).value


class RoutingProgram:
    """Every tensor is cut into `rows` equal parts, but for one that serves all of them, which has a single part."""

    def __init__(self, rows: int) -> None:
        self.routing = Routing(rows)
        self._emit = self.routing.emit
        self._known: dict[Any, int] = {}

    def add(self, step: Step, out: Tensor, experts: Tensor | None = None) -> bool:
        """Has the launch write a step's result, if it can. That may be a choice among `experts`, soon to be read."""
        length = len(self.routing.instructions)
        try:
            if out.dtype is torch.bool:
                raise _Unfit
            result = self._result(step, self.routing.rows)
            if experts is not None:
                self._emit(RowOp.PREFETCH, experts.dtype, 0, result, data=experts)
            self._emit(RowOp.STORE, out.dtype, 0, result, data=out)
        except (_Unfit, TooLong):
            del self.routing.instructions[length:]
            self._known = {key: number for key, number in self._known.items() if number < length}
            return False
        return True

    def _result(self, step: Step, parts: int) -> int:
        if (step, parts) not in self._known:
            width, rest = divmod(math.prod(step.layout.shape), parts)
            if rest or step.layout.axes not in ([], [(width * parts, 1)]):
                raise _Unfit
            lower = self._of_segments if isinstance(step.func, RowOp) else self._of_elements
            self._known[step, parts] = lower(step, parts, width)
        return self._known[step, parts]

    def _whole(self, x: Operand, parts: int) -> int:
        """A contiguous operand."""
        size, layout = math.prod(x.shape), layout_of(x)
        if size % parts or layout.axes not in ([], [(size, 1)]):
            raise _Unfit
        if isinstance(x, View):
            if not x.whole():
                raise _Unfit
            return self._result(x.step, parts)
        if x.dtype not in (*FLOAT_TYPES, torch.int64):
            raise _Unfit
        if (key := (x.data_ptr(), x.dtype, size, parts)) not in self._known:
            self._known[key] = self._emit(RowOp.LOAD, x.dtype, size // parts, data=x)
        return self._known[key]

    def _broadcast(self, x: Any, step: Step, parts: int) -> int:
        """An operand of a pointwise step. It may repeat each of its elements, and may be the same in every part."""
        if not isinstance(x, Operand) or x.dtype is torch.int64:
            raise _Unfit
        layout = layout_of(x).broadcast(step.layout.shape)
        axes = layout.axes
        if axes and not axes[-1][1]:
            axes.pop()
        if not axes or axes[0] == (parts, 0):
            axes, parts = axes[1:], 1
        if len(axes) > 1:
            raise _Unfit
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        own = layout._replace(shape=shape, strides=strides)
        return self._whole(View(x.step, own) if isinstance(x, View) else x.as_strided(*own), parts)

    def _of_elements(self, step: Step, parts: int, width: int) -> int:
        name, args, dtype = name_of(step.func), step.args, step.dtype
        if not step.is_pointwise or dtype is torch.int64:
            raise _Unfit

        def emit(op: RowOp, *operands: Any, **numbers: Any) -> int:
            return self._emit(op, dtype, width, *(self._broadcast(x, step, parts) for x in operands), **numbers)

        if name in ("_to_copy", "clone"):
            if dtype is torch.bool:
                return self._emit(RowOp.NOT, dtype, width, emit(RowOp.NOT, args[0]))
            source = self._broadcast(args[0], step, parts)
            is_same = dtype in (args[0].dtype, torch.float32) and self.routing.instructions[source].width == width
            return source if is_same else self._emit(RowOp.COPY, dtype, width, source)
        if name == "bitwise_not":
            return emit(RowOp.NOT, args[0])
        if dtype is torch.bool:
            raise _Unfit
        if name == "scalar_tensor":
            return emit(RowOp.FILL, low=_number(args[0]))
        if name == "sigmoid":
            return emit(RowOp.SIGMOID, args[0])
        if name == "masked_fill":
            return emit(RowOp.FILL_WHERE, *args[:2], low=_number(args[2]))
        if name == "clamp":
            low, high = (*args[1:], None, None)[:2]
            return emit(RowOp.CLAMP, args[0], low=_number(low, -math.inf), high=_number(high, math.inf))
        if name in _ARITHMETIC and not isinstance(args[1], Operand):
            return emit(_ARITHMETIC[name], args[0], low=_number(args[1]))
        if name in _ARITHMETIC and (dtype not in HALF_TYPES or all(getattr(x, "dtype", None) is dtype for x in args)):
            return emit(_ARITHMETIC[name], *args)
        top = name == "index" and len(args[0].shape) == 1 and made_by(args[1][0], RowOp.TOP)
        if top and top.args[0].shape[-1] <= args[0].shape[0]:
            table, index = self._whole(args[0], 1), self._whole(args[1][0], parts)
            return self._emit(RowOp.GATHER, dtype, width, table, index, segment=args[0].shape[0])
        raise _Unfit

    def _of_segments(self, step: Step, parts: int, width: int) -> int:
        """The operands are a tensor, perhaps an index into its last axis, and perhaps a number."""
        x, (index, number) = step.args[0], (*step.args[1:], None, None)[:2]
        segments, rest = divmod(math.prod(x.shape[:-1]), parts)
        if rest or (segments > 1 and step.func in (RowOp.SOFTMAX, RowOp.SCATTER)):
            raise _Unfit
        a, b = self._whole(x, parts), None if index is None else self._whole(index, parts)
        return self._emit(step.func, step.dtype, width, a, b, _number(number), segment=x.shape[-1])

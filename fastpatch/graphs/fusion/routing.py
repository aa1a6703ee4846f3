"""A router's reductions are put off like its pointwise operators, and the experts' product has one launch write all.

If anything else reads them first, as a trial does, each step takes a launch of its own, and gives the same bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion import pointwise
from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.routing_program import RoutingProgram
from fastpatch.graphs.fusion.steps import Step, View, layout_of
from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.linear.routing import MOST_ROWS, MOST_WIDTH, Routing, RowOp
from fastpatch.ops.pointwise import program
from fastpatch.programs import recorder

aten = torch.ops.aten


def _program(op: RowOp, args: Sequence[Any], out: Tensor) -> RoutingProgram | None:
    lowered = RoutingProgram(len(out))
    return (
        lowered if lowered.add(Step(op, tuple(args), layout_of(out), out.dtype, out.device, None, False), out) else None
    )


def _run_alone(op: RowOp, *args: Any, out: Tensor) -> None:
    lowered = _program(op, args, out)
    assert lowered
    recorder.launch(Routing.run, lowered.routing)


def _put_off(launches: Launches, op: RowOp, out: Tensor, *args: Any) -> Tensor:
    if not _program(op, [*map(launches.pending.operand, args)], out):
        launches.write(x for x in args if isinstance(x, Tensor))
    return launches.pending.put_off(out, op, *args, into=functools.partial(_run_alone, op))


def _result(launches: Launches, op: RowOp, shape: Sequence[int], dtype: torch.dtype, *args: Tensor) -> Tensor:
    return _put_off(launches, op, launches.pending.allocate(shape, dtype, args[0].device), *args)


def _is_small(x: Tensor, axis: int) -> bool:
    """Whether a launch takes an operator along this axis."""
    is_matrix = x.dim() in (2, 3) and axis in (-1, x.dim() - 1) and x.is_contiguous()
    return is_matrix and len(x) <= MOST_ROWS and 0 < x.numel() <= len(x) * MOST_WIDTH and program.runs_on(x.device)


def _takes(x: Tensor, axis: int) -> bool:
    return x.dtype in FLOAT_TYPES and _is_small(x, axis)


def _looks_along_rows(x: Tensor, axis: int, index: Tensor) -> bool:
    is_alike = x.dim() == index.dim() == 2 and (len(x), x.device) == (len(index), index.device)
    return is_alike and _takes(x, axis) and _is_small(index, axis) and index.dtype is torch.int64


def _is_routed(x: Any) -> bool:
    """Whether it comes from a ranking. A trial may have written that, so bits must not depend on the answer."""
    return isinstance(x, View) and (isinstance(x.step.func, RowOp) or any(map(_is_routed, x.step.args)))


def _softmax(launches: Launches, x: Tensor, axis: int, widens: bool) -> Tensor | None:
    if x.dim() != 2 or not _takes(x, axis):
        return None
    return _result(launches, RowOp.SOFTMAX, x.shape, torch.float32 if widens else x.dtype, x)


def _sum(launches: Launches, x: Tensor, axes: list[int] | None, keeps: bool = False) -> Tensor | None:
    if not (axes and len(axes) == 1 and _takes(x, axes[0])):
        return None
    return _result(launches, RowOp.SUM, (*x.shape[:-1], *[1] * keeps), x.dtype, x)


def _top(launches: Launches, x: Tensor, count: int, axis: int = -1, largest: bool = True, _: bool = True) -> Any:
    if not (largest and _takes(x, axis) and 0 < count <= x.shape[-1]):
        return None
    index = _result(launches, RowOp.TOP, (*x.shape[:-1], count), torch.int64, x)
    return _result(launches, RowOp.GATHER, index.shape, x.dtype, x, index), index


def _max(launches: Launches, x: Tensor, axis: int, keeps: bool = False) -> Any:
    found = _top(launches, x, 1, axis)
    return found and tuple(y if keeps else y.squeeze(-1) for y in found)


def _gather(launches: Launches, x: Tensor, axis: int, index: Tensor) -> Tensor | None:
    return (
        _result(launches, RowOp.GATHER, index.shape, x.dtype, x, index) if _looks_along_rows(x, axis, index) else None
    )


def _is_replaceable(launches: Launches, x: Tensor) -> bool:
    """Whether a change in place can become another step for the same memory."""
    return (step := launches.pending.step_of(x)) is not None and step.layout == layout_of(x) and x.is_contiguous()


def _scatter(launches: Launches, x: Tensor, axis: int, index: Tensor, value: Any) -> Tensor | None:
    is_number = type(value) in (int, float) and not math.isnan(value)
    if not (is_number and _is_replaceable(launches, x) and _looks_along_rows(x, axis, index)):
        return None
    if not _program(RowOp.SCATTER, [*map(launches.pending.operand, (x, index)), value], x):
        return None
    return _put_off(launches, RowOp.SCATTER, x, x, index, value)


def _in_place(func: Any, launches: Launches, x: Tensor, other: Any) -> Tensor | None:
    if not (_is_replaceable(launches, x) and _is_routed(launches.pending.operand(x))):
        return None
    result = pointwise.result_of(func, (x, other), {})
    if (
        not result
        or (tuple(result[0]), result[1]) != (x.shape, x.dtype)
        or getattr(other, "device", x.device) != x.device
    ):
        return None
    return launches.pending.put_off(x, *pointwise.simplified(func, (x, other)), is_pointwise=True)


def write_choice(launches: Launches, index: Tensor, experts: Tensor) -> None:
    """Writes a pending choice among `experts`, and all else that the router gave, if one launch can."""
    pending, lowered = launches.pending, RoutingProgram(len(index))
    choice = pending.source_of(index)
    if not choice or not lowered.add(choice, index, experts if launches.is_weight(experts) else None):
        return
    written = [index.untyped_storage()]
    for storage, step in list(pending.steps.items()):
        if step is not choice and not step.reads.isdisjoint(choice.reads):
            out = step.result_in(storage)
            if lowered.add(step, out):
                written.append(storage)
    launches.send()
    recorder.launch(Routing.run, lowered.routing)
    for storage in written:
        del pending.steps[storage]


KIND = "mlp"
PATTERNS: Rules = {
    aten._softmax.default: _softmax,
    aten.sum.dim_IntList: _sum,
    aten.topk.default: _top,
    aten.max.dim: _max,
    aten.gather.default: _gather,
    aten.scatter_.value: _scatter,
    aten.div_.Tensor: functools.partial(_in_place, aten.div.Tensor),
    aten.mul_.Tensor: functools.partial(_in_place, aten.mul.Tensor),
}

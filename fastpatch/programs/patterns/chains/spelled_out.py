"""Finds the steps that models spell out in many lines: rotary embeddings on pairs of neighbours, and RMS norms."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastpatch.programs.patterns.chains.steps import RESHAPES, Reader, Step
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, MULTIPLICATIONS, operands_of
from fastpatch.programs.symbolic.lines import VARIABLE, Call, Kind, Line, Value

_EVERY_SECOND = ((..., slice(0, None, 2)), 0), ((..., slice(None, None, 2)), 0), ((..., slice(1, None, 2)), 1)
_ASSIGNS_EVERY_SECOND = re.compile(r"t\d+\.__setitem__\(\(Ellipsis, slice\((0|None|1), None, 2\)\), (t\d+)\)")
Half = tuple[Value, int]  # a tensor, and 0 for its even features or 1 for the odd ones


def steps_in(editor: Editor) -> Iterator[Step]:
    finders = (
        (ADDS, _rotation_by_sum),
        ((torch.empty_like,), _rotation_by_assignment),
        (RESHAPES, _complex_rotation),
        (MULTIPLICATIONS, _rms_norm),
    )
    for functions, find in finders:
        for line, call in editor.calls_of(*functions):
            if (step := find(editor, line, call)) and step.x.shape == step.result.shape and _is_closed(editor, step):
                yield step


def _is_closed(editor: Editor, step: Step) -> bool:
    """Whether no other line needs what it makes of its input on the way."""
    inner = {step.x.name}
    for line in (line for line in editor.lines if line in step.lines and not inner.isdisjoint(line.read)):
        inner.update(line.assigned)
    inner -= {step.x.name, step.result.name}
    others = (line for line in editor.lines if line not in step.lines and not line.kind.reads_only_layouts)
    return inner.isdisjoint([*VARIABLE.findall(editor.source.result), *(x for line in others for x in line.read)])


def _settings(call: Call) -> tuple[Any, ...]:
    return *call.args[1:], *call.kwargs.values()


def _both_orders(call: Call | None) -> list[tuple[Value, ...]]:
    return list(itertools.permutations(operands)) if call and (operands := operands_of(call)) else []


def _whole_of_pairs(reader: Reader, pairs: Value) -> Value | None:
    """The tensor of which this is a view with each two neighbours along a last axis."""
    x = (view := reader.maker(pairs, *RESHAPES)) and view.args[0]
    return reader.unwidened(x) if x and pairs.shape == (*x.shape[:-1], x.shape[-1] // 2, 2) else None


def _half(reader: Reader, value: Any) -> Half | None:
    if call := reader.maker(value, Tensor.__getitem__):
        parity = next((parity for index, parity in _EVERY_SECOND if call.args[1] == index), None)
        return None if parity is None else (reader.unwidened(call.args[0]), parity)
    if (call := reader.maker(value, Tensor.unbind, torch.unbind)) and _settings(call) == (-1,):
        x = _whole_of_pairs(reader, call.args[0])
        return x and (x, call.results.index(value))
    return None


def _turned(reader: Reader, value: Value) -> Value | None:
    """The x of stack([-odd features of x, even features of x], -1), made flat again."""
    stack = (flat := reader.maker(reader.unwidened(value), *RESHAPES)) and reader.maker(flat.args[0], torch.stack)
    if not (stack and _settings(stack) == (-1,) and len(stack.args[0]) == 2):
        return None
    negated, even = reader.maker(stack.args[0][0], Tensor.neg, Tensor.__neg__), _half(reader, stack.args[0][1])
    is_turn = negated and even and even[1] == 0 and _half(reader, negated.args[0]) == (even[0], 1)
    return even[0] if even and is_turn and even[0].shape == value.shape else None


def _rotation_by_sum(editor: Editor, line: Line, call: Call) -> Step | None:
    """x * cos + turned(x) * sin"""
    for terms in _both_orders(call):
        products = [editor.maker_of(term, *MULTIPLICATIONS) for term in terms]
        for (x, cos), (turned, sin) in itertools.product(*(_both_orders(x and x[1]) for x in products)):
            reader = Reader(editor)
            if (x := reader.unwidened(x)) == _turned(reader, turned):
                lines = [*reader.lines, *(product[0] for product in products if product), line]
                return Step(x, call.result, lines, ("rotate",), (cos, sin), kind="attention")
    return None


def _rotation_by_assignment(editor: Editor, line: Line, call: Call) -> Step | None:
    """out[..., 0::2] = even * cos - odd * sin, and out[..., 1::2] = even * sin + odd * cos"""
    writes = editor.readers_of(call.result)[:2]
    matches = [x for write in writes if write.kind is Kind.CHANGES and (x := _ASSIGNS_EVERY_SECOND.match(str(write)))]
    if [match[1] == "1" for match in matches] != [False, True] or call.kwargs:
        return None
    reader, factors = Reader(editor), []
    values = {x.name: x for other in editor.lines if other.call for x in other.call.results}
    for match, functions in zip(matches, ((Tensor.sub, Tensor.__sub__), ADDS), strict=True):
        total = reader.maker(values.get(match[2]), *functions)
        for term in (total and operands_of(total)) or ():
            product = reader.maker(term, *MULTIPLICATIONS)
            factors += [_half(reader, factor) for factor in (product and operands_of(product)) or ()]
    if len(factors) != 8 or not (factors[1] and factors[3]):
        return None
    x, cos, sin = call.args[0], factors[1][0], factors[3][0]
    if factors != [(x, 0), (cos, 0), (x, 1), (sin, 1), (x, 0), (sin, 1), (x, 1), (cos, 0)]:
        return None
    return Step(x, call.result, [line, *reader.lines, *writes], ("rotate_pairs",), (cos, sin), kind="attention")


def _complex_rotation(editor: Editor, line: Line, call: Call) -> Step | None:
    """view_as_real(view_as_complex(pairs of x) * turns), made flat again. The turns then hold both tables."""
    reader = Reader(editor)
    real = reader.maker(call.args[0], torch.view_as_real)
    for numbers, turns in _both_orders(real and reader.maker(real.args[0], *MULTIPLICATIONS)):
        pairs = turns.dtype is torch.complex64 and reader.maker(numbers, torch.view_as_complex)
        if pairs and turns.shape[-1:] == numbers.shape[-1:] and (x := _whole_of_pairs(reader, pairs.args[0])):
            name = f"{editor.source.constant(_as_table, 'as_table')}({turns.name})"
            table = turns._replace(name=name, dtype=torch.float32, shape=(*turns.shape[:-1], x.shape[-1]))
            return Step(x, call.result, [*reader.lines, line], ("rotate_pairs",), (table, table), kind="attention")
    return None


def _as_table(turns: Tensor) -> Tensor:
    return torch.view_as_real(turns.resolve_conj()).flatten(-2)


def _rms_norm(editor: Editor, line: Line, call: Call) -> Step | None:
    """x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)"""
    for x, factor in _both_orders(call):
        reader = Reader(editor)
        plus = (root := reader.maker(factor, torch.rsqrt, Tensor.rsqrt)) and reader.maker(root.args[0], *ADDS)
        mean = plus and reader.maker(plus.args[0], Tensor.mean)
        square = mean and _settings(mean) == (-1, True) and reader.maker(mean.args[0], Tensor.pow)
        if not (plus and square and _settings(square) == (2,) and list(map(type, _settings(plus))) == [float]):
            continue
        if (x := reader.unwidened(x)) == reader.unwidened(square.args[0]):
            return Step(x, call.result, [*reader.lines, line], ("rms_norm",), (), plus.args[1], "rms_norm")
    return None

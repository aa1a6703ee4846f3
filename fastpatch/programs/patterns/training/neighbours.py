"""What a launch may take over from the calls of `projections` beside it: a bias before it, and a cast after it."""

from typing import NamedTuple

import torch

from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.linear.projections import projections
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.symbolic.lines import VARIABLE, Line, Value


def bias_in(editor: Editor, value: Value) -> Value | None:
    """The bias of the linear layer that gives this value to one line, if that bias costs a cast or a sum there."""
    if not (editor.only_reader(value) and (maker := editor.maker_of(value, projections))):
        return None
    bias = maker[1].args[2][maker[1].results.index(value)]
    is_costly = isinstance(bias, Value) and (bias.requires_grad or bias.dtype is not value.dtype)
    return bias if is_costly else None


def take_bias(editor: Editor, value: Value, bias: Value | None) -> str:
    """Leaves the `bias_in` a value to its reader. Returns a text for what the value then is, in the trace's terms."""
    if bias is None or not (maker := editor.maker_of(value, projections)):
        return value.name
    line, (_, (x, weights, biases, *others), _, results) = maker
    biases = [None if result == value else each for result, each in zip(results, biases, strict=True)]
    editor.replace(line, [], projections, (x, weights, biases, *others), results)
    return f"({value.name} - {bias.name}).type_as({value.name})"


class Casts(NamedTuple):
    """The calls that round an fp32 value to a half type before they use it."""

    lines: list[Line]
    rounded: Value  # which is yet to be made
    are_all_readers: bool


def casts_of(editor: Editor, maker: Line, value: Value) -> Casts | None:
    readers = [(line, call.args[-1].dtype) for line, call in editor.calls_of(projections) if call.args[0] == value]
    if value.dtype is not torch.float32 or not readers or (dtype := readers[0][1]) not in HALF_TYPES:
        return None
    if not editor.changes_nothing_between(maker, readers[-1][0]):
        return None
    lines = [line for line, each in readers if each is dtype]
    others = [line for line in editor.readers_of(value) if not (line.kind.reads_only_layouts or line in lines)]
    is_returned = value.name in VARIABLE.findall(editor.source.result)
    return Casts(lines, value._replace(name=editor.source.variable(), dtype=dtype), not (others or is_returned))


def hand_to(editor: Editor, lines: list[Line], value: Value) -> None:
    """Has these calls of `projections` read this value."""
    for line in lines:
        assert line.call
        editor.replace(line, [], projections, (value, *line.call.args[1:]), line.call.results)

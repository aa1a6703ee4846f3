"""Reads single lines of a trace as steps of the chain op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.norm_kernel import ALONE, NormCall
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, MULTIPLICATIONS, WIDENINGS, other_operand, widened_by
from fastpatch.programs.symbolic.lines import Call, Line, Value

CASTS = *WIDENINGS, Tensor.type_as, Tensor.half, Tensor.bfloat16
RESHAPES = Tensor.view, Tensor.reshape, Tensor.unflatten, Tensor.flatten, Tensor.view_as, torch.reshape


class Step(NamedTuple):
    """Some lines that turn `x` into `result`, the last of which does so. A cast has no words."""

    x: Value
    result: Value
    lines: list[Line]
    words: tuple[str, ...] = ()
    operands: tuple[Value, ...] = ()
    eps: float = 0.0
    kind: str = "residual"  # of kernel, which the user's options must allow

    @property
    def splits_rows(self) -> bool:
        return self.result.shape != self.x.shape


class Reader:
    """Follows values back through a trace, and collects the lines that it passes."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self.lines = editor, list[Line]()

    def maker(self, value: Any, *functions: Any) -> Call | None:
        if found := self._editor.maker_of(value, *functions):
            self.lines.insert(0, found[0])
        return found and found[1]

    def unwidened(self, value: Value) -> Value:
        found = self._editor.maker_of(value, *WIDENINGS)
        if not (found and (narrow := widened_by(found[1]))):
            return value
        self.lines.insert(0, found[0])
        return narrow


def step_on(editor: Editor, line: Line, x: Value) -> Step | None:
    """The line as a step that goes on from this value."""
    if not (call := line.call) or len(call.results) != 1 or call.result.device != x.device:
        return None
    result = call.result
    if call.function in RESHAPES:
        is_split = call.args[0] == x and result.shape[:-2] == x.shape[:-1] and len(result.shape) == len(x.shape) + 1
        return Step(x, result, [line]) if is_split else None
    if result.shape != x.shape:
        return None
    if call.function in CASTS:
        return Step(x, result, [line]) if call.args[0] == x else None
    if call.function is norm_kernel.norm:
        return _norm_step(line, NormCall(*call.args), result) if call.args[0] == x else None
    other = other_operand(call, (*ADDS, *MULTIPLICATIONS), x)
    # Of two operands of this shape, the later one has the steps before it that could join.
    if not other or (other.shape == x.shape and editor.place_of(other) > editor.place_of(x)):
        return None
    reader, word = Reader(editor), "add" if call.function in ADDS else "multiply"
    if word == "multiply" and (plus := reader.maker(other, *ADDS)) and plus.args[1:] == (1,) and not plus.kwargs:
        word, other = "scale", plus.args[0]
    else:
        reader.lines.clear()
    operand = reader.unwidened(other)
    return Step(x, result, [*reader.lines, line], (word,), (operand,))


def _norm_step(line: Line, norm: NormCall, result: Value) -> Step | None:
    if norm.fusion != ALONE or norm.clamp or norm.offset not in (0, 1):
        return None
    kind = "layer_norm" if norm.center else "rms_norm"
    affine = [(word, x) for word, x in (("scale" if norm.offset else "multiply", norm.weight), ("add", norm.bias)) if x]
    words, operands = tuple(word for word, _ in affine), tuple(x for _, x in affine)
    return Step(norm.x, result, [line], (kind, *words), operands, norm.eps, kind)

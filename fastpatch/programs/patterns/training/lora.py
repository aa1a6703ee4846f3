"""Finds a LoRA adapter around a linear layer: result + scale * up(down(dropout(x))), with PEFT's casts between."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.linear.projections import Lora
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import ADDS, MULTIPLICATIONS, linear_operands, other_operand
from fastpatch.programs.symbolic.lines import Call, Line, Value


class Adapter(NamedTuple):
    down: Value
    up: Value
    seed: Value | None
    lora: Lora
    lines: list[Line]
    result: Value  # of the layer with its adapter
    renamed: dict[Value, Value]  # for each value that is no longer made, one of its layout


def is_cast(call: Call, dtype: torch.dtype) -> bool:
    """Whether it only changes the dtype, and loses nothing of a value in this one."""
    x, result = call.args[0], call.result
    is_plain = call.function is Tensor.to and len(call.args) + len(call.kwargs) == 2
    return is_plain and x.device == result.device and result.dtype in (dtype, torch.float32)


class _Chain:
    """Walks from a value back to what it was made of, through lines whose results nothing else looks at."""

    def __init__(self, editor: Editor, value: Value, dtype: torch.dtype) -> None:
        self.editor, self.value, self.dtype = editor, value, dtype
        self.lines: list[Line] = []

    def _maker(self, *functions: object) -> tuple[Line, Call] | None:
        of_dropout = f"{self.value.name}.is_contiguous()" if Tensor.to in functions else None
        readers = [
            x for x in self.editor.readers_of(self.value) if not x.chooses_a_kernel and x.expression != of_dropout
        ]
        is_private = readers == [self.editor.only_reader(self.value)]
        return self.editor.maker_of(self.value, *functions) if is_private else None

    def step(self, *functions: object) -> Call | None:
        """Goes on to the first operand of one of these functions, if that has made the value."""
        if not (maker := self._maker(*functions)) or (Tensor.to in functions and not is_cast(maker[1], self.dtype)):
            return None
        self.lines.append(maker[0])
        self.value = maker[1].args[0]
        return maker[1]

    def product(self) -> Value | None:
        """The weight of a linear layer without a bias."""
        operands = (call := self.step(F.linear)) and linear_operands(call)
        return operands[1] if operands and operands[2] is None else None


def adapter_of(editor: Editor, x: Value, base: Value, dtype: torch.dtype) -> Adapter | None:
    """`base` is the layer's own result for `x`, and `dtype` that of its product."""
    lines, unstored = [], [base]
    if (line := editor.only_reader(base)) and line.call and line.call.function is Tensor.clone and not line.call.kwargs:
        lines, unstored = [line], [base, line.call.result]
    add = editor.only_reader(unstored[-1])
    if not (add and add.call and (update := other_operand(add.call, ADDS, unstored[-1]))):
        return None
    chain = _Chain(editor, update, dtype)
    chain.step(Tensor.to)
    scaling = chain.step(*MULTIPLICATIONS)
    if not (scaling and len(scaling.args) == 2 and type(scaling.args[1]) in (int, float) and not scaling.kwargs):
        return None
    computed_in, up, down = chain.value.dtype, chain.product(), chain.product()
    dropping = chain.step(dropout) if chain.value.name != x.name else None
    cast = chain.step(Tensor.to) if chain.value.name != x.name else None
    if not (up and down and chain.value.name == x.name and up.dtype is down.dtype and up.dtype in FLOAT_TYPES):
        return None
    # bf16 has the range of fp32, and the sum is rounded to it anyway.
    if up.shape[0] != base.shape[-1] or not (computed_in is dtype or dtype is torch.bfloat16):
        return None
    lines, result = [*lines, *chain.lines, add], add.call.result
    if (line := editor.only_reader(result)) and line.call and is_cast(line.call, dtype):
        lines, unstored, result = [*lines, line], [*unstored, result], line.call.result
    seed, site, dropped_levels = dropping.args[1:] if dropping else (None, 0, 0)
    lora = Lora(down.shape[0], down.dtype, float(scaling.args[1]), dropped_levels, (site,))
    renamed = dict.fromkeys(unstored, result) | ({cast.result: x} if cast else {})
    return Adapter(down, up, seed, lora, lines, result, renamed)

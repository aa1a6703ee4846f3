"""The backward half of a run of steps, as straight-line Python, and what it needs of the forward pass."""

import copy
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.activation.hidden_units import hidden_units
from fastpatch.ops.linear.casts import add, cast
from fastpatch.programs.backward.steps import Step, Writer, as_tuple
from fastpatch.programs.symbolic.functions import function_of
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line

# A result of these ops is made again instead of saved, if it comes from several saved tensors besides weights.
MADE_AGAIN = gated_activation, hidden_units


def _total(dtype: torch.dtype, *parts: Tensor | None) -> Tensor | None:
    total = None
    for part in parts:
        total = total if part is None else part if total is None else add(total, part, dtype)
    return total if total is None else cast(total, dtype)


def _tensors_in(text: str) -> list[str]:
    return [name for name in dict.fromkeys(VARIABLE.findall(text)) if name[0] == "t"]


class BackwardHalf:
    """`outputs` are the steps' results that later lines read, and `inputs` the earlier tensors that get a gradient.

    Its functions take the `saved` tensors, and then the `others`: the sizes and the modules that the steps name.
    """

    def __init__(self, writer: Writer, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        self._writer, self._steps, self.outputs = writer, steps, outputs
        made = {name: step for step in steps for name in step.line.assigned}
        reached = dict.fromkeys(outputs)
        for step in reversed(steps):
            reached |= dict.fromkeys(filter(writer.needs_gradient, step.operands_reached(reached)))
        self.inputs = [x for x in reached if x not in made]
        # Only one of several results can lack a gradient when its step runs.
        grads = [[self._absent(x, y) if len(x.line.assigned) > 1 else "None" for y in x.line.assigned] for x in steps]
        texts = [step.backward(each) for step, each in zip(steps, grads, strict=True)]
        needed = _tensors_in(" ".join(texts))
        self._made_again = {x: lines for x in needed if (lines := self._cheap_way_to(x, made, needed))}
        self.saved = [x for x in needed if x not in self._made_again]
        # A second derivative runs the steps again, and so needs all that they read.
        recorded = " ".join(step.line.expression for step in steps)
        self.only_for_a_rerun = [x for x in _tensors_in(recorded) if x not in made and x not in self.saved]
        words = dict.fromkeys(re.findall(r"\w+", " ".join([*texts, recorded])))
        is_size = [bool(VARIABLE.fullmatch(x)) and x[0] == "s" for x in words]
        modules = {x for x in writer.source.parameters if not VARIABLE.fullmatch(x)}
        self.others = [x for x, size in zip(words, is_size, strict=True) if size or x in modules]
        self._functions: dict[tuple[bool, ...], Callable[..., Any]] = {}

    def _cheap_way_to(self, name: str, made: dict[str, Step], needed: Sequence[str]) -> list[Line]:
        """The lines that make this value from others that are needed anyway, or none if it is better saved."""
        if name not in made or len((line := made[name].line).assigned) != 1:
            return []
        operands, call = _tensors_in(line.expression), self._writer.parsed(line)
        is_view = line.kind is Kind.VIEWS and len(operands) == 1
        activations = [x for x in operands if not (x in self._writer.values and self._writer.values[x].is_weight)]
        if not (is_view or (call and call.function in MADE_AGAIN and len(activations) > 1)):
            return []
        ways = [self._cheap_way_to(x, made, needed) for x in operands]
        is_at_hand = all(way or x in needed for x, way in zip(operands, ways, strict=True))
        return [*itertools.chain(*ways), line] if is_at_hand else []

    def _absent(self, step: Step, result: str) -> str:
        """What stands for the gradient of a result that has got none."""
        writer, value = self._writer, self._writer.values.get(result)
        if not (value and value.dtype.is_floating_point and (result in writer.read or step.line.kind is Kind.VIEWS)):
            return "None"
        dtype, device = writer.named(value.dtype), writer.named(value.device)
        return f"{writer.named(torch.zeros)}({writer.shape_of(result)}, dtype={dtype}, device={device})"

    def _compiled(self, parameters: Sequence[str], lines: Sequence[Line], results: Sequence[str]) -> Callable[..., Any]:
        source = copy.copy(self._writer.source)
        source.parameters, source.result = list(parameters), as_tuple(results)
        return function_of(source, lines)

    def rerun(self) -> Callable[..., Sequence[Tensor]]:
        """Gives the outputs from lines that autograd records. It takes `only_for_a_rerun` after the `saved` tensors."""
        parameters = [*self.saved, *self.only_for_a_rerun, *self.others]
        return self._compiled(parameters, [step.line for step in self._steps], self.outputs)

    def function_for(self, has_gradient: tuple[bool, ...]) -> Callable[..., Sequence[Tensor | None]]:
        """Gives the inputs' gradients. It takes those of the outputs last, of which only these are tensors."""
        if has_gradient not in self._functions:
            self._functions[has_gradient] = self._written(has_gradient)
        return self._functions[has_gradient]

    def _written(self, has_gradient: Sequence[bool]) -> Callable[..., Any]:
        writer, lines = self._writer, list[Line]()
        variable = copy.copy(writer.source).variable  # Another thread may be writing a function too.
        incoming = [variable() for _ in self.outputs]
        parts = {x: [grad] for x, grad, is_given in zip(self.outputs, incoming, has_gradient, strict=True) if is_given}

        def total(name: str) -> str:
            return f"{writer.named(_total)}({writer.named(writer.values[name].dtype)}, {', '.join(parts[name])})"

        for step in reversed(self._steps):
            results, reached = step.line.assigned, set(filter(writer.needs_gradient, step.operands_reached(parts)))
            if not reached:
                continue
            expression = step.backward([total(x) if x in parts else self._absent(step, x) for x in results])
            again = (line for x in _tensors_in(expression) for line in self._made_again.get(x, ()))
            lines += [line for line in dict.fromkeys(again) if line not in lines]
            targets = [variable() if x in reached else "_" for x in step.operands]
            lines.append(Line(Kind.COMPUTES, as_tuple([*targets, "*_"]), expression))
            for operand, target in zip(step.operands, targets, strict=True):
                if target != "_":
                    parts.setdefault(operand, []).append(target)
        results = [total(x) if x in parts else "None" for x in self.inputs]
        return self._compiled([*self.saved, *self.others, *incoming], lines, results)

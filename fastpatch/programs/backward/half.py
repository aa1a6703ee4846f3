"""The backward half of a run of steps, as straight-line Python, and what it needs of the forward pass."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.programs.backward.steps import Step, Writer, as_tuple
from fastpatch.programs.symbolic.functions import function_of
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line

# A result of these ops is not saved, if it comes from several tensors that are. The backward half makes it again.
MADE_AGAIN = (gated_activation,)


def _total(dtype: torch.dtype, *parts: Tensor | None) -> Tensor | None:
    total = None
    for part in parts:
        total = total if part is None else part if total is None else total + part
    return total if total is None or total.dtype is dtype else total.to(dtype)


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
        results = [step.line.assigned for step in steps]  # Only one of several can lack a gradient.
        grads = [list(map(self._absent, names)) if len(names) > 1 else ["None"] for names in results]
        texts = [step.backward(each) for step, each in zip(steps, grads, strict=True)]
        needed = _tensors_in(" ".join(texts))
        self._made_again = {x: made[x].line for x in needed if x in made and self._is_cheap(made[x], needed)}
        self.saved = [x for x in needed if x not in self._made_again]
        # A second derivative runs the steps again, and so needs all that they read.
        recorded = " ".join(step.line.expression for step in steps)
        self.only_for_a_rerun = [x for x in _tensors_in(recorded) if x not in made and x not in self.saved]
        words = dict.fromkeys(re.findall(r"\w+", " ".join([*texts, recorded])))
        is_size = [bool(VARIABLE.fullmatch(x)) and x[0] == "s" for x in words]
        modules = {x for x in writer.source.parameters if not VARIABLE.fullmatch(x)}
        self.others = [x for x, size in zip(words, is_size, strict=True) if size or x in modules]
        self._functions: dict[tuple[bool, ...], Callable[..., Any]] = {}

    def _is_cheap(self, step: Step, needed: Sequence[str]) -> bool:
        operands, call = _tensors_in(step.line.expression), self._writer.parsed(step.line)
        is_listed = call is not None and call.function in MADE_AGAIN and len(step.line.assigned) == 1
        return is_listed and len(operands) > 1 and set(operands) <= set(needed)

    def _absent(self, result: str) -> str:
        """What stands for the gradient of a result that has got none."""
        writer, value = self._writer, self._writer.values.get(result)
        if not (value and value.dtype.is_floating_point and result in writer.read):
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
        writer, lines, unmade = self._writer, list[Line](), dict(self._made_again)
        variable = copy.copy(writer.source).variable  # Another thread may be writing a function too.
        incoming = [variable() for _ in self.outputs]
        parts = {x: [grad] for x, grad, is_given in zip(self.outputs, incoming, has_gradient, strict=True) if is_given}

        def total(name: str) -> str:
            return f"{writer.named(_total)}({writer.named(writer.values[name].dtype)}, {', '.join(parts[name])})"

        for step in reversed(self._steps):
            results, reached = step.line.assigned, set(filter(writer.needs_gradient, step.operands_reached(parts)))
            if not reached:
                continue
            expression = step.backward([total(x) if x in parts else self._absent(x) for x in results])
            lines += [unmade.pop(x) for x in _tensors_in(expression) if x in unmade]
            targets = [variable() if x in reached else "_" for x in step.operands]
            lines.append(Line(Kind.COMPUTES, as_tuple([*targets, "*_"]), expression))
            for operand, target in zip(step.operands, targets, strict=True):
                if target != "_":
                    parts.setdefault(operand, []).append(target)
        results = [total(x) if x in parts else "None" for x in self.inputs]
        return self._compiled([*self.saved, *self.others, *incoming], lines, results)

"""Steps that each go on from the one before, on rows of one shape, become one launch of the chain op.

Such are a norm with a scale and a shift from a conditioning vector, a gated residual, and the norm of queries or keys
with their rotation. A chain stands where its last step stood. Plain adds and norms are left to the other patterns.
"""

import dataclasses
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.core.layout import axis_order
from fastpatch.ops.pointwise.chain import MOST_AXES, MOST_OPERANDS, WIDTHS, chain
from fastpatch.programs.patterns.chains import spelled_out
from fastpatch.programs.patterns.chains.steps import Step, step_on
from fastpatch.programs.patterns.editor import Comparison, Editor
from fastpatch.programs.patterns.spellings import MULTIPLICATIONS
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, Value, with_names

_MOST_STEPS = 12
_READS_A_SHAPE = re.compile(r"t\d+\.(shape|size\(|numel\()")


def apply(editor: Editor) -> None:
    spelled = list(spelled_out.steps_in(editor))
    if not (spelled or editor.calls_of(*MULTIPLICATIONS)):
        return
    taken: set[Line] = set()
    for line in [line for line in editor.lines if line.call]:
        for x in line.call.args if line.call and line not in taken and line in editor.lines else ():
            steps = _steps_from(editor, line, x, spelled) if isinstance(x, Value) else []
            chains = (_Chain(editor, steps[:count], spelled) for count in range(len(steps), 0, -1))
            if (found := next((x for x in chains if x.is_worth_a_launch and x.is_possible), None)) and found.fuse():
                taken.update(found.lines)
                break


def _steps_from(editor: Editor, first: Line, x: Value, spelled: Sequence[Step]) -> list[Step]:
    steps: list[Step] = []
    readers = [first]
    while len(steps) < _MOST_STEPS:
        whole = (step for step in spelled if step.x == x and not set(readers).isdisjoint(step.lines))
        single = (step_on(editor, line, x) for line in readers)
        if (step := next(whole, None) or next(filter(None, single), None)) is None:
            break
        steps.append(step)
        x, readers = step.result, editor.readers_of(step.result)
    return steps


def _is_broadcast(shape: Sequence[int], onto: Sequence[int]) -> bool:
    """Its rows may be narrower, and are then repeated."""
    pairs = zip(shape[-2::-1], onto[-2::-1], strict=False)
    return len(shape) <= len(onto) and all(size in (1, other) for size, other in pairs)


def _have_layouts(widths: tuple[int, ...], *tensors: Tensor) -> bool:
    pairs = zip(tensors, widths, strict=True)
    return all((x.shape[-1], x.stride(-1)) == (n, 1) and _is_broadcast(x.shape, tensors[0].shape) for x, n in pairs)


class _Chain:
    """After a view that splits each row into heads, it may only rotate those, with tables that all heads share."""

    def __init__(self, editor: Editor, steps: list[Step], spelled: Sequence[Step]) -> None:
        self._editor, self._steps, self._spelled = editor, steps, spelled
        self._x, self._result, self._place = steps[0].x, steps[-1].result, steps[-1].lines[-1]
        self.lines = {line for step in steps for line in step.lines}
        self._split = next((at for at, step in enumerate(steps) if step.splits_rows), len(steps))
        self._words = [word for step in steps for word in step.words]

    @property
    def is_worth_a_launch(self) -> bool:
        is_scaled = any(step.words in (("multiply",), ("scale",)) for step in self._steps if _has_a_vector(step))
        works = [step for step in self._steps if step.words]
        return (is_scaled and len(works) > 1) or any(step in self._spelled for step in works)

    def _outside_readers(self, value: Value) -> list[Line]:
        return [x for x in self._editor.readers_of(value) if x not in self.lines and not x.kind.reads_only_layouts]

    def _kept(self) -> list[Step]:
        """The steps before the last whose results are needed too."""
        returned = VARIABLE.findall(self._editor.source.result)
        return [x for x in self._steps[:-1] if x.result.name in returned or self._outside_readers(x.result)]

    @property
    def is_possible(self) -> bool:
        editor, steps, x, kept = self._editor, self._steps, self._x, self._kept()
        operands, on_heads = [t for step in steps for t in step.operands], steps[self._split + 1 :]
        values = x, *operands, *(step.result for step in steps)
        places = sorted(map(editor.lines.index, self.lines.intersection(editor.lines)))
        own_writes = {line for step in self._spelled for line in step.lines}
        early = set(editor.lines[: places[-1]]) - self.lines
        made = {step.result.name for step in steps}
        return (
            all(t.dtype in FLOAT_TYPES and t.device == x.device and t.shape for t in values)
            and len(x.shape) <= MOST_AXES
            and all(t.shape[-1] == step.x.shape[-1] and t.shape[-1] in WIDTHS for step in steps for t in step.operands)
            and x.shape[-1] in WIDTHS
            and len(operands) <= MOST_OPERANDS
            and made.isdisjoint(name for t in operands for name in VARIABLE.findall(t.name))
            and sum(word.endswith("norm") for word in self._words) <= 1
            and all(line.allows(step.kind) for step in steps for line in step.lines)
            and all(
                line.kind is not Kind.CHANGES or line in own_writes for line in editor.lines[places[0] : places[-1]]
            )
            and len(kept) <= (self._split == len(steps))
            and all(step not in self._spelled and self._can_wait(step.result, early) for step in kept)
            and (self._split == len(steps) or (self._split > 0 and self._rotates(on_heads)))
            and all(_is_laid_out_like(step.result, step.x) for step in steps if not step.splits_rows)
        )

    def _can_wait(self, value: Value, early: set[Line]) -> bool:
        """Whether no line before the chain's place needs more of the value than its shape."""
        readers = (line for line in self._editor.readers_of(value) if line in early and not line.chooses_a_kernel)
        return all(line.kind is Kind.GUARDS or _READS_A_SHAPE.match(line.expression) for line in readers)

    @staticmethod
    def _rotates(steps: list[Step]) -> bool:
        tables = [t for step in steps for t in step.operands]
        is_plain = all(not step.splits_rows and (step.kind == "attention" or not step.words) for step in steps)
        return is_plain and bool(tables) and all(t.shape[-2:-1] == (1,) for t in tables)

    def fuse(self) -> bool:
        editor, steps, x, split, place = self._editor, self._steps, self._x, self._split, self._place
        operands = [t if at < split else _without_heads(t) for at, step in enumerate(steps) for t in step.operands]
        tensors, result, kept = (x, *operands), self._result, self._kept()
        check, widths = editor.source.constant(_have_layouts, "have_layouts"), tuple(t.shape[-1] for t in tensors)
        holds = all(t.strides[-1] == 1 for t in tensors)
        if not editor.require(place, f"{check}({widths}, {', '.join(t.name for t in tensors)})", holds=holds):
            return False
        words = " ".join(word for step in steps for word in (*step.words, *["keep"] * (step in kept)))
        settings = repr(words), max(step.eps for step in steps), result.dtype, kept[0].result.dtype if kept else None
        arguments = *tensors, *[None] * (MOST_OPERANDS - len(operands)), *settings
        results = [result, *(step.result for step in kept)]
        # These assign what the chain now does. The other lines that it stands for are dropped once nothing reads them.
        names = {t.name for t in results}
        dropped = [line for line in self.lines if line.kind is Kind.CHANGES or not names.isdisjoint(line.assigned)]
        call, lines_after = editor.call_text(chain, arguments), len(editor.lines) - editor.lines.index(place) - 1
        viewing = []
        if split < len(steps):
            results = [result._replace(name=editor.source.variable(), shape=x.shape)]
            unflatten = f".unflatten(-1, {result.shape[-2:]})"
            viewing, call = [Line(Kind.VIEWS, result.name, results[0].name + unflatten)], f"{call}[0]{unflatten}"
        editor.replace(place, [line for line in dropped if line is not place], chain, arguments, results)
        end = len(editor.lines) - lines_after
        self._redirect_layout_reads([*editor.lines[:end], *viewing], editor.lines[end:], results[0])
        precision = max((t.dtype for step in steps for t in (step.x, step.result, *step.operands)), key=_coarseness)
        addend = next((t for t in operands if t.shape == x.shape), None)
        compared = result, *(step.result for step in kept)
        editor.comparisons.append(Comparison(call, compared, precision, addend, after=place))
        editor.drop_unread_lines()
        return True

    def _redirect_layout_reads(self, before: list[Line], after: list[Line], rows: Value) -> None:
        """No value inside the chain is made any longer, and each was laid out as its result is.

        So their shapes are read from its input, and the guards on them follow it. `rows` is its result without heads.
        """
        inner, split = [step.result.name for step in self._steps[:-1]], self._split
        shapes = {name: inner[split] if at >= split else self._x.name for at, name in enumerate(inner)}
        layouts = {name: self._result.name if at >= split else rows.name for at, name in enumerate(inner)}
        view = self._steps[split].lines[0] if split < len(inner) else None

        def redirected(line: Line) -> Line:
            reads_a_shape = line is view or (line.kind is Kind.DERIVES and _READS_A_SHAPE.match(line.expression))
            names = shapes if reads_a_shape else layouts if line.kind is Kind.GUARDS else {}
            is_same = names.keys().isdisjoint(line.read)
            return line if is_same else dataclasses.replace(line, expression=with_names(line.expression, names))

        guards = [line for line in before if line.kind is Kind.GUARDS and not layouts.keys().isdisjoint(line.read)]
        self._editor.lines = list(map(redirected, (*(line for line in before if line not in guards), *guards, *after)))


def _has_a_vector(step: Step) -> bool:
    return any(t.shape != step.x.shape for t in step.operands)


def _is_laid_out_like(result: Value, x: Value) -> bool:
    orders = ([axis for axis in axis_order(t.strides) if t.shape[axis] > 1] for t in (result, x))
    return next(orders) == next(orders)


def _without_heads(table: Value) -> Value:
    """At a size where it has more heads than one, the guard sees a width that differs."""
    return table._replace(name=f"{table.name}.flatten(-2)", shape=(*table.shape[:-2], table.shape[-1]))


def _coarseness(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps

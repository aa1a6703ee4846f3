"""Applies the patterns in their order, and gives the lines of the program and those that test it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fastpatch.programs.patterns import (
    add_after_norm,
    add_before_norm,
    gated_activation,
    gated_projection,
    head_norms,
    linear,
    shared_mask,
)
from fastpatch.programs.patterns.editor import Comparison, Editor
from fastpatch.programs.symbolic.lines import Kind, Line
from fastpatch.programs.symbolic.source import Source

PATTERNS = head_norms, add_after_norm, add_before_norm, gated_activation, gated_projection, shared_mask, linear

# Takes a fused call's results, those of the lines that it replaces, its first operand and its addend, if it has one.
# It raises if the results differ.
Compare = Callable[[Tensor | Sequence[Tensor], Sequence[Tensor], Tensor, Tensor | None], None]


class Rewritten(NamedTuple):
    lines: list[Line]
    audit: list[Line]  # the trace as it was, with each fused call made beside the lines that it replaces


def _comparison_line(source: Source, comparison: Comparison, compare: Compare) -> Line:
    call, results, operand, addend = comparison
    arguments = f"{call}, [{', '.join(x.name for x in results)}], {operand.name}, {addend and addend.name}"
    return Line(Kind.UPDATES, "", f"{source.constant(compare, 'compare')}({arguments})")


def rewritten(source: Source, compare: Compare, *, trains: bool = False) -> Rewritten:
    editor = Editor(source, trains=trains)
    audit = list(editor.lines)
    for pattern in PATTERNS:
        pattern.apply(editor)
    for comparison in editor.comparisons:
        names = {x.name for x in comparison.results}
        last = max(place for place, line in enumerate(audit) if not names.isdisjoint(line.assigned))
        audit.insert(last + 1, _comparison_line(source, comparison, compare))
    return Rewritten(editor.lines, audit)

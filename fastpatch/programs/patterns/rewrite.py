"""Applies the patterns in their order, and gives the lines of the program and those that test it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastpatch.programs.patterns import (
    add_after_norm,
    add_before_norm,
    chains,
    channel_layouts,
    gated_activation,
    group_norm,
    head_norms,
    joined_input,
    linear,
    needless_division,
    plain_attention,
    shared_mask,
)
from fastpatch.programs.patterns.editor import Comparison, Editor
from fastpatch.programs.patterns.training import (
    activation,
    needless_casts,
    projections,
    residual,
    rounded_norm,
    seeded_dropout,
)
from fastpatch.programs.symbolic.lines import Kind, Line
from fastpatch.programs.symbolic.source import Source

_SHARED = add_after_norm, gated_activation, shared_mask, projections
_OF_OTHER_LIBRARIES = needless_division, chains, group_norm, channel_layouts, plain_attention, joined_input
PATTERNS = head_norms, *_OF_OTHER_LIBRARIES, *_SHARED, add_before_norm, linear
TRAINING_PATTERNS = head_norms, *_SHARED, needless_casts, activation, residual, add_before_norm, rounded_norm

# Takes a fused call's results, those of the lines that it replaces, the dtype of its operands, and any addend.
# It raises if the results differ.
Compare = Callable[[Tensor | Sequence[Tensor], Sequence[Tensor], torch.dtype, Tensor | None], None]


class Rewritten(NamedTuple):
    lines: list[Line]
    audit: list[Line]  # the trace as it was, with each fused call made beside the lines that it replaces
    draws_other_masks: bool  # than the trace does, and so do the lines of the audit


def _comparison_line(source: Source, comparison: Comparison, compare: Compare) -> Line:
    call, results, precision, addend, _ = comparison

    def named(dtype: torch.dtype) -> str:
        return source.constant(dtype, str(dtype).removeprefix("torch."))

    expected = ", ".join(f"{x.name}.to({named(x.dtype)})" for x in results)
    arguments = f"{call}, [{expected}], {named(precision)}, {addend and addend.name}"
    return Line(Kind.UPDATES, "", f"{source.constant(compare, 'compare')}({arguments})")


def rewritten(source: Source, compare: Compare, *, trains: bool = False, seeds_dropout: bool = False) -> Rewritten:
    editor = Editor(source, trains=trains)
    draws_other_masks = seeds_dropout and seeded_dropout.apply(editor)
    audit = list(editor.lines)
    for pattern in TRAINING_PATTERNS if trains else PATTERNS:
        pattern.apply(editor)
    for comparison in editor.comparisons:
        names = {x.name for x in comparison.results}
        last = max(at for at, x in enumerate(audit) if x is comparison.after or not names.isdisjoint(x.assigned))
        audit.insert(last + 1, _comparison_line(source, comparison, compare))
    return Rewritten(editor.lines, audit, draws_other_masks)

"""Puts each run of steps in a program behind one autograd node. Most layers are a single run.

A line that is no step, such as torch's attention or a router's top-k, ends a run, and autograd records it as usual.
So does a line whose tensors something changes in place. A run also ends after a result that the caller gets to see, so
that this result has its whole gradient, and its hooks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fastpatch.programs.backward import linear_steps, op_steps, torch_steps
from fastpatch.programs.backward.half import BackwardHalf
from fastpatch.programs.backward.node import CompareGradients, Node
from fastpatch.programs.backward.steps import Step, Writer, as_tuple, changed_by
from fastpatch.programs.symbolic.functions import SWITCHES_GRADIENTS
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, needed
from fastpatch.programs.symbolic.source import Source


def _step_of(writer: Writer, line: Line) -> Step | None:
    if line.kind.has_effect or line.kind.reads_only_layouts or not line.assigned or not (call := writer.parsed(line)):
        return None
    kinds = linear_steps, op_steps, torch_steps
    return next(filter(None, (kind.step_of(writer, line, call) for kind in kinds)), None)


def _has_gradient(writer: Writer, line: Line) -> bool:
    """Whether autograd may have to record the line."""
    if line.kind.has_effect or line.kind.reads_only_layouts:
        return line.kind.has_effect
    is_described = line.assigned and line.assigned[0] in writer.values
    return any(map(writer.needs_gradient, line.assigned if is_described else line.read))


def _is_ours(writer: Writer, line: Line) -> bool:
    return linear_steps.takes(line) or writer.as_a_call(line) is not line


def _runs(writer: Writer, lines: Sequence[Line], steps: dict[Line, Step]) -> Iterator[list[Line]]:
    """The steps of each. One without an op of ours is left to autograd, whose own nodes cost less."""
    escaping = {name for line in lines if line.kind is Kind.UPDATES for name in line.read}
    escaping.update(VARIABLE.findall(writer.source.result))
    changed, run = {x for line in lines for x in changed_by(line, lines)}, list[Line]()
    for line in lines:
        is_unchanged = line.kind.reads_only_layouts or changed.isdisjoint((*line.assigned, *line.read))
        if is_unchanged and not _has_gradient(writer, line):
            continue
        is_step = line in steps and is_unchanged
        reads_escaping = any(x in escaping and x in line.read for earlier in run for x in earlier.assigned)
        if reads_escaping or not is_step:
            yield from [run] * any(_is_ours(writer, x) for x in run)
            run = []
        run += [line] * is_step
    yield from [run] * any(_is_ours(writer, x) for x in run)


def _switching_gradients(is_on: bool) -> Line:
    return Line(Kind.UPDATES, "", f"{SWITCHES_GRADIENTS}({is_on})")


def _behind_a_node(
    writer: Writer, run: list[Line], lines: Sequence[Line], steps: dict[Line, Step], compare: CompareGradients | None
) -> list[Line]:
    """What takes the place of the lines from the first step of a run to its last."""
    source, inside = writer.source, lines[lines.index(run[0]) : lines.index(run[-1]) + 1]
    later = {x for line in lines[lines.index(run[-1]) + 1 :] if not line.kind.reads_only_layouts for x in line.read}
    later.update(VARIABLE.findall(source.result))
    outputs = [x for line in run for x in line.assigned if x in later and writer.needs_gradient(x)]
    body = [new for line in inside for new in (steps[line].forward if line in steps else writer.as_written(line))]
    half = BackwardHalf(writer, [steps[line] for line in run], outputs)
    if not half.inputs:  # Nothing that later lines read has a gradient.
        return [_switching_gradients(False), *body, _switching_gradients(True)]
    weights = {x.name for x in writer.values.values() if x.is_weight}
    node = Node(half, weights, writer.values[half.inputs[0]].device)
    saved, name = source.variable(), source.constant(node, f"node{len(source.constants)}")
    kept = {*half.saved, *node.activations}
    last = max((at + 1 for at, line in enumerate(body) if not kept.isdisjoint(line.assigned)), default=0)
    arguments = ", ".join(map(as_tuple, (half.saved, node.activations, node.weights)))
    body.insert(last, Line(Kind.COMPUTES, saved, f"{name}.save({arguments})"))
    ending = f"{name}.audit({source.constant(compare, 'compare_gradients')}, " if compare else f"{name}.attach("
    lists = source.variable("s")  # As a part of the plan, it serves all layers that meet the same layouts.
    arguments = ", ".join([saved, as_tuple([lists, *half.others]), as_tuple(outputs), *half.inputs])
    return [
        Line(Kind.DERIVES, lists, "{}"),
        _switching_gradients(False),
        *body,
        Line(Kind.UPDATES, as_tuple(outputs), f"{ending}{arguments})"),
    ]


def lowered(source: Source, lines: Sequence[Line], compare: CompareGradients | None = None) -> list[Line]:
    """The lines as a program runs them, in the grad mode of the moment. With `compare`, each node tests itself."""
    lines = needed(lines, source.result, checks=True)
    # An op's result that has no name still has a place among its gradients.
    lines = [replace(x, targets=x.targets.replace("_", source.variable())) if "_" in x.targets else x for x in lines]
    writer, has_gradients = Writer(source, lines), torch.is_grad_enabled()
    lines = [line for line in lines if not line.chooses_a_kernel]
    candidates = lines if has_gradients else [x for x in lines if linear_steps.takes(x)]
    steps = {line: step for line in candidates if (step := _step_of(writer, line))}
    runs = {run[0]: run for run in _runs(writer, lines, steps)} if has_gradients else {}
    written, at = [], 0
    while at < len(lines):
        if run := runs.get(line := lines[at]):
            written += _behind_a_node(writer, run, lines, steps, compare)
        else:
            is_lowered = linear_steps.takes(line) and not (has_gradients and _has_gradient(writer, line))
            written += steps[line].forward if is_lowered else writer.as_written(line)
        at = lines.index(run[-1]) + 1 if run else at + 1
    with_shapes = writer.shape_lines(source.parameters)
    for line in written:
        with_shapes += [line, *writer.shape_lines(line.assigned if line.kind is not Kind.UPDATES else [])]
    return with_shapes

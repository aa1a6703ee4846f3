"""Writes a trace's lines out as the two functions of a program.

`check` runs every line: it reads the shapes, computes the sizes and tests the guards. All of that follows from the
layouts of the inputs. It also records each stretch of our own launches as a launch list. So later calls with the same
layouts go to `run`, which is handed the sizes and the lists, and only launches.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, needed, with_names
from fastpatch.programs.symbolic.source import Source

SWITCHES_GRADIENTS = "set_grad_enabled"  # the function with which a line does so


class GuardFailed(Exception):
    """The traced code would take another branch on these inputs."""


@dataclass(frozen=True)
class SymbolicProgram:
    check: Callable[..., tuple[Any, tuple[Any, ...]]]  # takes the inputs, and gives the result and the plan
    run: Callable[..., Any]  # takes the plan and then the inputs
    listing: str  # the lines of `run`, and then the guards, with each size spelled out

    def __str__(self) -> str:
        return self.listing


class _Stretch(NamedTuple):
    """Launches of ours with nothing but views between them."""

    name: str  # of its launch list
    first: Line
    last: Line
    inputs: list[str]
    results: list[str]


def _tensors(names: Iterator[str] | Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name[0] == "t"]


def _stretches(launches: Sequence[Line], result: str) -> Iterator[_Stretch]:
    groups = itertools.groupby(launches, lambda line: line.kind in (Kind.LAUNCHES, Kind.VIEWS))
    for number, lines in enumerate(list(group) for _, group in groups):
        if any(line.kind is Kind.LAUNCHES for line in lines):
            made = _tensors(name for line in lines for name in line.assigned)
            later = {name for line in launches[launches.index(lines[-1]) + 1 :] for name in line.read}
            later.update(VARIABLE.findall(result))
            inputs = _tensors(name for line in lines for name in line.read if name not in made)
            yield _Stretch(f"list{number}", lines[0], lines[-1], inputs, [name for name in made if name in later])


def _deaths(lines: Sequence[Line], result: str) -> dict[Line, list[str]]:
    """For each line, the tensors that the function has made and that no later line reads."""
    alive = set(_tensors(name for line in lines for name in line.assigned)) - set(VARIABLE.findall(result))
    deaths = {}
    for line in reversed(lines):
        deaths[line] = sorted(alive.intersection((*line.assigned, *line.read)))
        alive.difference_update(deaths[line])
    return deaths


def _deleting(names: Sequence[str]) -> list[str]:
    return [f"del {', '.join(names)}"] * bool(names)


def _indented(body: Sequence[str]) -> list[str]:
    return [f"    {text}" for text in body]


def _body(lines: Sequence[Line], result: str, stretches: Sequence[_Stretch] = (), *, records: bool = True) -> list[str]:
    """Each tensor that it makes is let go after its last use. It either `records` the stretches' lists or runs them."""
    deaths, body, start = _deaths(lines, result), [], 0

    trains = any(SWITCHES_GRADIENTS in line.expression for line in lines)

    def spelled(part: Sequence[Line]) -> list[str]:
        return [text for line in part for text in (str(line), *_deleting(deaths[line]))]

    for name, first, last, inputs, results in stretches:
        body += spelled(lines[start : lines.index(first)])
        inside = lines[lines.index(first) : (start := lines.index(last) + 1)]
        if records:
            body.append(f"with LaunchList({', '.join([*inputs, f'trains={trains}'])}) as {name}:")
            body += _indented([*spelled(inside), f"{name}.finish({', '.join(results)})"])
        else:
            dead = ["made", *(x for line in inside for x in deaths[line] if x in inputs)]
            body.append(f"if made := {name}.run({', '.join(inputs)}):")
            body += [*_indented([f"{', '.join(results)}, = made", *_deleting(dead)]), "else:"]
            body += _indented(spelled(inside))
    return [*body, *spelled(lines[start:]), f"return {result}"]


def _compiled(source: Source, parameters: Sequence[str], body: Sequence[str]) -> Callable[..., Any]:
    if any(SWITCHES_GRADIENTS in text for text in body):
        body = ["with enable_grad():", *_indented(body)]  # which an exception then leaves as it has found it
    text = "\n".join([f"def program({', '.join(parameters)}):", *_indented(body)])
    scope = source.constants | {"GuardFailed": GuardFailed, "LaunchList": LaunchList, "__name__": __name__}
    scope |= {"enable_grad": torch.enable_grad, SWITCHES_GRADIENTS: torch._C._set_grad_enabled}
    made: dict[str, Any] = {}
    exec(compile(text, "<fastpatch program>", "exec"), scope, made)
    return made["program"]


def function_of(source: Source, lines: Sequence[Line]) -> Callable[..., Any]:
    """Runs these lines with their guards, and gives the trace's result."""
    return _compiled(source, source.parameters, _body(needed(lines, source.result, checks=True), source.result))


def program_of(source: Source, lines: Sequence[Line]) -> SymbolicProgram:
    """`lines` are the trace's own, or what patterns have made of them."""
    result, launches = source.result, needed(lines, source.result, checks=False)
    stretches = list(_stretches(launches, result))
    read = {*VARIABLE.findall(result), *(name for line in launches for name in line.read)}
    sizes = [line.targets for line in lines if line.kind is Kind.DERIVES and line.targets in read]
    plan = "(" + "".join(f"{name}, " for name in (*sizes, *(stretch.name for stretch in stretches))) + ")"
    checks = _body(needed(lines, f"{result}, {plan}", checks=True), f"{result}, {plan}", stretches)
    runs = [f"{plan} = plan", *_body(launches, result, stretches, records=False)]
    functions = _compiled(source, source.parameters, checks), _compiled(source, ["plan", *source.parameters], runs)
    return SymbolicProgram(*functions, _listing(lines, launches, result))


def _listing(lines: Sequence[Line], launches: Sequence[Line], result: str) -> str:
    spelled: dict[str, str] = {}
    for line in lines:
        if line.kind is Kind.DERIVES:
            op, is_kernel, _ = (text := line.expression).partition(".choose(")
            spelled[line.targets] = op if is_kernel else with_names(f"({text})" if " " in text else text, spelled)
    guards = [f"require {line.expression}" for line in lines if line.kind is Kind.GUARDS]
    return with_names("\n".join([*map(str, launches), f"return {result}", *guards]), spelled)

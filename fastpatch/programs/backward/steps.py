"""A step is a line of a program whose gradient we can write down. This file has what all kinds of step share."""

import ast
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, Value
from fastpatch.programs.symbolic.source import Source


class Step(NamedTuple):
    line: Line  # as autograd could record it
    forward: list[Line]  # that give its results without autograd
    operands: Sequence[str]
    # Takes the texts of its results' gradients, and gives an expression for a sequence of its operands' gradients.
    # The backward half saves each variable in that expression.
    backward: Callable[[Sequence[str]], str]
    own_operands: Sequence[Sequence[str]] = ()  # for each result, those on which no other result depends

    def operands_reached(self, with_gradient: Container[str]) -> list[str]:
        """Those that get a gradient if these values do. As in autograd, the others get none, rather than zeros."""
        results = self.line.assigned
        pairs = list(zip(results, self.own_operands, strict=False))
        unreached = {x for _, own in pairs for x in own} - {x for y, own in pairs if y in with_gradient for x in own}
        return [x for x in self.operands if x not in unreached] if any(x in with_gradient for x in results) else []


class Expression(NamedTuple):
    """A line's call, with the text of each argument. The first argument of a method or a property is its tensor.

    Patterns rename variables in a line's text and not in its Call, so the text is what counts.
    """

    function: Any  # None for a method or a property
    name: str
    args: list[str]
    kwargs: dict[str, str]


def changed_by(line: Line, lines: Sequence[Line]) -> set[str]:
    """The tensors that a line may change in place, with all that may share their memory."""
    if line.kind is not Kind.CHANGES:
        return set()
    changed = {name for name in (*line.assigned, *line.read) if name[0] == "t"}
    views = [{x for x in (*view.assigned, *view.read) if x[0] == "t"} for view in lines if view.kind is Kind.VIEWS]
    while related := [names for names in views if names & changed and not names <= changed]:
        changed.update(*related)
    return changed


class Writer:
    """Knows a program's values, and writes the lines that steps need."""

    def __init__(self, source: Source, lines: Sequence[Line]) -> None:
        self.source = source
        calls = [line.call for line in (*source.lines, *lines) if line.call]
        described = (x for call in calls for x in (*call.args, *call.kwargs.values(), *call.results))
        self.values = {x.name: x for x in described if isinstance(x, Value)}
        self.read = {name for line in lines if not line.kind.reads_only_layouts for name in line.read}
        self.read.update(VARIABLE.findall(source.result))
        self._ops = {line.targets: line.expression.partition(".")[0] for line in lines if line.chooses_a_kernel}
        self._shapes: dict[str, str] = {}
        self._leads_to_a_result = set(VARIABLE.findall(source.result))  # by lines that pass a gradient back
        for line in reversed(lines):
            used = self._leads_to_a_result.intersection(changed_by(line, lines) or line.assigned)
            if line.kind is Kind.UPDATES or any(self._may_pass_a_gradient(x, line) for x in used):
                self._leads_to_a_result.update(x for x in line.read if x[0] == "t")

    def _may_pass_a_gradient(self, name: str, line: Line) -> bool:
        """A change in place may give a gradient to a tensor that the trace has seen without one."""
        if (value := self.values.get(name)) is None:
            return True
        return value.requires_grad or (line.kind is Kind.CHANGES and value.dtype.is_floating_point)

    def needs_gradient(self, text: str) -> bool:
        """False also for what only steers a choice, such as an indexer's scores. Stock's graph does not reach those."""
        return text in self._leads_to_a_result and text in self.values and self.values[text].requires_grad

    def named(self, function: Any) -> str:
        return self.source.constant(
            function, getattr(function, "__name__", None) or str(function).removeprefix("torch.")
        )

    def shape_of(self, name: str) -> str:
        """The variable for a tensor's shape, which `shape_lines` assigns."""
        if name not in self._shapes:
            self._shapes[name] = self.source.variable("s")
        return self._shapes[name]

    def shape_lines(self, names: Sequence[str]) -> list[Line]:
        """For those of these tensors whose shapes have been asked for."""
        return [Line(Kind.DERIVES, self._shapes[x], f"{x}.shape") for x in dict.fromkeys(names) if x in self._shapes]

    def parsed(self, line: Line) -> Expression | None:
        text = line.expression
        node = ast.parse(text, mode="eval").body
        called, args, kwargs = node, [], {}
        if isinstance(node, ast.Call):
            called, args = node.func, [text[x.col_offset : x.end_col_offset] for x in node.args]
            kwargs = {str(x.arg): text[x.value.col_offset : x.value.end_col_offset] for x in node.keywords}
        match called:
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if VARIABLE.fullmatch(owner):
                return Expression(None, name.strip("_"), [owner, *args], kwargs)
            case ast.Name(id=name) if (function := self.source.constants.get(self._ops.get(name, name))) is not None:
                return Expression(function, getattr(function, "__name__", "").strip("_"), args, kwargs)
        return None

    def launch(self, op: Any, targets: str, args: Sequence[object]) -> list[Line]:
        """Calls one of our ops, which chooses its kernel right there, and so in the grad mode that holds there."""
        kind, name = Kind.LAUNCHES if op.is_listed else Kind.COMPUTES, self.source.constant(op, op._schema.name)
        return self._chosen(kind, targets, name, f"({', '.join(map(str, args))})")

    def _chosen(self, kind: Kind, targets: str, op: str, arguments: str) -> list[Line]:
        kernel = self.source.variable("k")
        return [Line(Kind.DERIVES, kernel, f"{op}.choose{arguments}"), Line(kind, targets, kernel + arguments)]

    def as_written(self, line: Line) -> list[Line]:
        """The line, after its own choice of a kernel if it makes one."""
        kernel, _, arguments = line.expression.partition("(")
        return (
            self._chosen(line.kind, line.targets, self._ops[kernel], f"({arguments}") if kernel in self._ops else [line]
        )

    def as_a_call(self, line: Line) -> Line:
        """The line, with a call of the op itself in the place of a kernel that was chosen before."""
        kernel, _, arguments = line.expression.partition("(")
        return Line(Kind.COMPUTES, line.targets, f"{self._ops[kernel]}({arguments}") if kernel in self._ops else line


def as_tuple(texts: Sequence[object]) -> str:
    return f"({''.join(f'{text}, ' for text in texts).rstrip()})"

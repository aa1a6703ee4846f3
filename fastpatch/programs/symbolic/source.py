"""A trace as lines of Python, from which two functions are made.

`check` runs every line: it reads the shapes, computes the sizes and tests the guards. All of that follows from the
layouts of the inputs. So later calls with the same layouts go to `run`, which is handed the sizes and only launches.
"""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"\b[tsk]\d+\b")  # a tensor, a size or the kernel that an op has chosen


class GuardFailed(Exception):
    """The traced code would take another branch on these inputs."""


class _Kind(enum.Enum):
    COMPUTES = enum.auto()  # tensors
    CHANGES = enum.auto()  # a tensor in place, or an object that it was given
    DERIVES = enum.auto()  # a value from the layouts of tensors
    GUARDS = enum.auto()


class _Line(NamedTuple):
    kind: _Kind
    targets: str
    expression: str

    def __str__(self) -> str:
        if self.kind is _Kind.GUARDS:
            return f"if not ({self.expression}): raise GuardFailed"
        return f"{self.targets} = {self.expression}" if self.targets else self.expression


@dataclass(frozen=True)
class SymbolicProgram:
    check: Callable[..., tuple[Any, tuple[Any, ...]]]  # takes the inputs, and gives the result and the sizes
    run: Callable[..., Any]  # takes the sizes and then the inputs
    listing: str  # the lines of `run`, and then the guards, with each size spelled out

    def __str__(self) -> str:
        return self.listing


def _needed(lines: Sequence[_Line], result: str, *, checks: bool) -> list[_Line]:
    """Without the lines whose values nothing reads."""
    read, kept = set(_VARIABLE.findall(result)), []
    for line in reversed(lines):
        is_read = not read.isdisjoint(_VARIABLE.findall(line.targets))
        if line.kind is _Kind.CHANGES or (
            (checks or line.kind is _Kind.COMPUTES) and (is_read or line.kind is _Kind.GUARDS)
        ):
            read.update(_VARIABLE.findall(line.expression))
            kept.append(line)
    return kept[::-1]


def _body(lines: Sequence[_Line], result: str) -> list[str]:
    """Each tensor that it makes is let go after its last use."""
    made = {name for line in lines for name in _VARIABLE.findall(line.targets) if name[0] == "t"}
    made -= set(_VARIABLE.findall(result))
    body = [f"return {result}"]
    for line in reversed(lines):
        dead = sorted(made.intersection(_VARIABLE.findall(str(line))))
        made.difference_update(dead)
        body += [f"del {', '.join(dead)}"] * bool(dead) + [str(line)]
    return body[::-1]


class Source:
    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._globals: dict[str, Any] = {"GuardFailed": GuardFailed}
        self._derived: dict[str, str] = {}  # the variable of each expression
        self._guards: set[str] = set()
        self._count = 0

    def variable(self, prefix: str = "t") -> str:
        self._count += 1
        return f"{prefix}{self._count - 1}"

    def constant(self, value: Any, label: str) -> str:
        """The name by which the lines know a function or another object."""
        name = re.sub(r"\W", "_", label).strip("_") + "_"
        while self._globals.setdefault(name, value) is not value and self._globals[name] != value:
            name += "_"
        return name

    def size(self, expression: str, prefix: str = "s") -> str:
        """The variable of a value that follows from layouts alone."""
        if expression not in self._derived:
            self._derived[expression] = self.variable(prefix)
            self._lines.append(_Line(_Kind.DERIVES, self._derived[expression], expression))
        return self._derived[expression]

    def guard(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self._lines.append(_Line(_Kind.GUARDS, "", condition))

    def call(self, targets: str, expression: str, *, has_effect: bool) -> None:
        self._lines.append(_Line(_Kind.CHANGES if has_effect else _Kind.COMPUTES, targets, expression))

    def finish(self, parameters: Sequence[str], result: str) -> SymbolicProgram:
        launches = _needed(self._lines, result, checks=False)
        read = {name for text in (result, *(x.expression for x in launches)) for name in _VARIABLE.findall(text)}
        sizes = "(" + "".join(f"{name}, " for name in self._derived.values() if name in read) + ")"
        checks = _needed(self._lines, f"{result}, {sizes}", checks=True)
        functions = {
            f"check({', '.join(parameters)})": _body(checks, f"{result}, {sizes}"),
            f"run({', '.join(['sizes', *parameters])})": [f"{sizes} = sizes", *_body(launches, result)],
        }
        text = "".join(f"def {head}:\n" + "".join(f"    {x}\n" for x in body) for head, body in functions.items())
        made: dict[str, Any] = {}
        exec(compile(text, "<fastpatch program>", "exec"), self._globals | {"__name__": __name__}, made)
        return SymbolicProgram(made["check"], made["run"], self._listing(launches, result))

    def _listing(self, launches: Sequence[_Line], result: str) -> str:
        spelled: dict[str, str] = {}

        def spell(text: str) -> str:
            return _VARIABLE.sub(lambda match: spelled.get(match[0], match[0]), text)

        for expression, name in self._derived.items():
            op, is_kernel, _ = expression.partition(".choose(")
            spelled[name] = op if is_kernel else spell(f"({expression})" if " " in expression else expression)
        guards = [f"require {line.expression}" for line in self._lines if line.kind is _Kind.GUARDS]
        return spell("\n".join([*map(str, launches), f"return {result}", *guards]))

"""Collects the lines of a trace, and names what they use."""

import re
import weakref
from typing import Any, NamedTuple

from fastpatch.programs.symbolic.lines import Kind, Line, Value


class TokenwisePart(NamedTuple):
    """The lines of a module that is known to give each row of its result from that row of its operands."""

    lines: list[Line]
    operands: list[str]
    result: Value


class Source:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.parameters: list[str] = []
        self.result = ""  # the expression that it returns
        self.constants: dict[str, Any] = {}
        self.fixes_a_length = False  # whether the code has used one as a plain number, and so serves no other
        self.tokenwise_parts: list[TokenwisePart] = []
        self.given_numbers: list[weakref.ref[Any]] = []  # the stand-ins that follow from numbers among the arguments
        self._derived: dict[str, str] = {}  # the variable of each expression
        self._guards: set[str] = set()
        self._count = 0

    def variable(self, prefix: str = "t") -> str:
        self._count += 1
        return f"{prefix}{self._count - 1}"

    def constant(self, value: Any, label: str) -> str:
        """The name by which the lines know a function or another object."""
        name = re.sub(r"\W", "_", label).strip("_") + "_"
        while self.constants.setdefault(name, value) is not value and self.constants[name] != value:
            name += "_"
        return name

    def size(self, expression: str, prefix: str = "s") -> str:
        """The variable of a value that follows from layouts alone."""
        if expression not in self._derived:
            self._derived[expression] = self.variable(prefix)
            self.lines.append(Line(Kind.DERIVES, self._derived[expression], expression))
        return self._derived[expression]

    def guard(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(Line(Kind.GUARDS, "", condition))

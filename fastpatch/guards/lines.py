"""What each line of a function names and assigns, read from its bytecode."""

import dis
import functools
import re
from dataclasses import dataclass, field
from types import CodeType

_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "attrgetter")
# After one of those: an object by its dotted name, and then a string.
_WITH_A_LITERAL_NAME = re.compile(r"(PUSH_NULL )?(LOAD_(FAST|DEREF|GLOBAL)\w* (LOAD_ATTR )*)?STRING ")


@dataclass
class Line:
    names: set[str] = field(default_factory=set)  # of globals, attributes, closure variables and imports, and strings
    imports: list[str] = field(default_factory=list)
    builtins: set[str] = field(default_factory=set)  # the globals that it reads, which may be built-in functions
    computes_a_name: bool = False  # whether it looks up an attribute whose name is not written out
    assigns_inside: bool = False  # whether it assigns or deletes an attribute or an item
    assigns_outside: bool = False  # whether it assigns a global, or a variable of the function around it


@functools.lru_cache(maxsize=1024)
def lines_of(code: CodeType) -> dict[int, Line]:
    """By their numbers. This takes a millisecond, so it is not for the libraries' code."""
    numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    kinds = ["STRING" if x.opname == "LOAD_CONST" and isinstance(x.argval, str) else x.opname for x in steps]
    lines: dict[int, Line] = {}
    for index, step in enumerate(steps):
        line, name = lines.setdefault(numbers.get(step.offset) or code.co_firstlineno, Line()), step.argval
        if step.opcode in dis.hasname or step.opcode in dis.hasfree or kinds[index] == "STRING":
            line.names.add(name)
        if step.opname == "IMPORT_NAME":
            line.imports.append(name)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.builtins.add(name)
        if step.opcode in dis.hasname and name in _BY_NAME:
            following = " ".join(kinds[index + 1 : index + 12]) + " "
            line.computes_a_name |= not _names_a_literal(following)
        action, _, target = step.opname.partition("_")
        if action in ("STORE", "DELETE"):
            line.assigns_inside |= target in ("ATTR", "SUBSCR", "SLICE")
            line.assigns_outside |= target == "GLOBAL" or (target == "DEREF" and name in code.co_freevars)
    return lines


def _names_a_literal(following: str) -> bool:
    """Takes the kinds of the instructions after a load of getattr or its like. Nothing may extend the string."""
    match = _WITH_A_LITERAL_NAME.match(following)
    rest = following[match.end() :].partition("CALL")[0] if match else ""
    return bool(match) and not re.search("BINARY_|FORMAT_|BUILD_STRING|LOAD_METHOD|^LOAD_ATTR", rest)

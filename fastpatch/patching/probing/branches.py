"""Shows that real calls run no code that the probe did not.

That is so if every condition that the probe met is settled: decided by settings, globals, dtypes, the training flag
and which arguments are None, all of which are guarded or probed. A branch that only raises is harmless too.
"""

import ast
import dis
import functools
import linecache
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType

from torch import Tensor

from fastpatch.guards.origins import is_plumbing
from fastpatch.guards.snapshots import SCALARS
from fastpatch.guards.trace import Function, Trace
from fastpatch.patching.probing.verdict import Unrecognised

_PURE = ("getattr", "hasattr", "len", "tuple", "list", "range", "enumerate", "zip", "int", "float", "bool")


def require_settled(trace: Trace, *, fixed: Collection[str] = (), devices: Collection[str] | None = None) -> None:
    """Refuses code with a condition that is not settled.

    `fixed` names arguments and functions whose state the patch checks. `devices` are the only types that it takes.
    """
    for function in trace:
        code = function.code
        if code.co_name.endswith(("comp>", "genexpr>")) or not _has_branches(code):
            continue  # a comprehension is read with the function around it
        definitions = _definitions("".join(linecache.getlines(code.co_filename, function.scope)))
        if code.co_firstlineno not in definitions:
            raise Unrecognised(f"its {code.co_name} has branches, and no source in which to read them")
        for definition in definitions[code.co_firstlineno]:
            reader = _Reader(function, definition, fixed, devices)
            for condition in _conditions(definition):
                was_met = not function.lines.isdisjoint(range(condition.lineno, (condition.end_lineno or 0) + 1))
                if was_met and not reader.is_settled(condition):
                    raise Unrecognised(f"its {code.co_name} branches on {ast.unparse(condition)}")


def _has_branches(code: CodeType) -> bool:
    """Whether the code has any condition or loop."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    steps = (step.opname for step in dis.get_instructions(code))
    return any("_IF_" in step or step == "FOR_ITER" for step in steps) or any(map(_has_branches, inner))


@functools.lru_cache(maxsize=4)
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """The functions in a file, by their first line."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file was edited, or is a notebook's cell
        return {}
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _conditions(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions that choose what runs, but for those that only choose whether to raise."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Assert | ast.Raise):
        return
    if isinstance(node, ast.If) and any(isinstance(step, ast.Raise) for step in (*node.body[:1], *node.orelse[:1])):
        children.remove(node.test)
    elif isinstance(node, ast.If | ast.IfExp | ast.While):
        yield node.test
    elif isinstance(node, ast.BoolOp):
        yield from node.values[:-1]
    elif isinstance(node, ast.For | ast.comprehension):
        yield from (node.iter, *getattr(node, "ifs", ()))
    elif isinstance(node, ast.Match):
        yield from (node.subject, *(case.guard for case in node.cases if case.guard))
    for child in children:
        yield from _conditions(child)


def _is_device_type(node: ast.expr) -> bool:
    return ast.unparse(node).endswith(".device.type")


class _Reader:
    """Follows the expressions of one function back to what they depend on."""

    def __init__(
        self, function: Function, definition: ast.AST, fixed: Collection[str], devices: Collection[str] | None
    ) -> None:
        code = function.code
        self._function, self._fixed, self._devices = function, fixed, devices
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._given = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)} | {*code.co_freevars}
        self._sources: dict[str, list[ast.expr]] = {}
        for node in ast.walk(definition):
            source = getattr(node, "iter", None) or getattr(node, "value", None)
            for target in getattr(node, "targets", None) or filter(None, [getattr(node, "target", None)]):
                for name in ast.walk(target):
                    if source and isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                        self._sources.setdefault(name.id, []).append(source)

    def is_settled(self, node: ast.AST, following: frozenset[str] = frozenset()) -> bool:
        parts = list(ast.iter_child_nodes(node))
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                return True
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [ast.Constant(other)]) if _is_device_type(left):
                return self._devices is not None and other not in self._devices
            case ast.Attribute(attr="dtype") | ast.Call(func=ast.Name(id="isinstance")):
                return True
            case ast.Name(id=name):
                return name in following or self._is_settled_name(name, following | {name})
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if library := self._library(name):
                return isinstance(getattr(library, attribute, library), (type, *SCALARS))
            case ast.Attribute(value=ast.Attribute(), attr=attribute) if attribute != "shape":
                if hasattr(Tensor, attribute):  # such as a weight's device, which is not guarded
                    return False
            case ast.Call(func=ast.Name(id=name)) if name in _PURE:
                pass
            case ast.Call(func=called):
                return any(f"{ast.unparse(called)}.".startswith(f"{name}.") for name in self._fixed)
        return all(self.is_settled(part, following) for part in parts)

    def _is_settled_name(self, name: str, following: frozenset[str]) -> bool:
        if name in self._fixed:
            return True
        if name in self._given:
            if name not in self._function.steady:
                return False
        elif name in self._locals and name not in self._sources:
            return False
        return all(self.is_settled(source, following) for source in self._sources.get(name, ()))

    def _library(self, name: str) -> ModuleType | None:
        value = None if name in self._locals else self._function.scope.get(name)
        return value if isinstance(value, ModuleType) and is_plumbing(value.__name__) else None

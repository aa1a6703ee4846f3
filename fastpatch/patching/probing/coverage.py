"""Finds the conditions that a probe has taken both ways. They hide no code, so they may depend on sizes.

It is for a patch that takes only tensors of the probe's ranks, so a test of a rank hides none either.
"""

import ast
import contextlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

from fastpatch.guards.trace import Trace

_RANK_TEST = re.compile(r"len\(\w+\.shape\) == \d")


def _lines(node: ast.stmt | ast.expr) -> set[int]:
    return set(range(node.lineno, (node.end_lineno or node.lineno) + 1))


def _is_plain(node: ast.AST) -> bool:
    return not any(isinstance(part, ast.IfExp | ast.BoolOp) for part in ast.walk(node))


def _explored(code: CodeType, runs: list[set[int]]) -> Iterator[ast.expr]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return
    for node in ast.walk(ast.increment_lineno(tree, code.co_firstlineno - 1)):
        if isinstance(node, ast.If | ast.IfExp) and _RANK_TEST.fullmatch(ast.unparse(node.test)):
            yield node.test
        elif isinstance(node, ast.If | ast.For):
            header = node.test if isinstance(node, ast.If) else node.iter
            entered = {bool(lines & _lines(node.body[0])) for lines in runs if lines & _lines(header)}
            if _is_plain(header) and (entered == {True, False} or (isinstance(node, ast.For) and True in entered)):
                yield header
        elif isinstance(node, ast.ListComp | ast.GeneratorExp) and _is_plain(node):
            yield from (x.iter for x in node.generators if isinstance(x.iter, ast.Tuple) and not x.ifs)


class Coverage:
    def __init__(self) -> None:
        self.trace = Trace()
        self._runs: defaultdict[CodeType, list[set[int]]] = defaultdict(list)  # the lines of each

    @contextlib.contextmanager
    def of_one_run(self) -> Iterator[None]:
        try:
            with self.trace:
                yield
        finally:
            for function in self.trace:
                self._runs[function.code].append(set(function.lines))
                function.lines.clear()

    def without_explored(self) -> Trace:
        """The trace of all runs, as if they had never met those conditions."""
        for function in self.trace:
            runs = self._runs[function.code]
            function.lines = set().union(*runs).difference(*map(_lines, _explored(function.code, runs)))
        return self.trace

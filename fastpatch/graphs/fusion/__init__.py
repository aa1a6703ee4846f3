"""Rules over the operators of a recorded run, one a file. Watching every operator is slow, but a graph pays once.

A file gives `RULES` for operators, `PATTERNS` that are like rules but see operands while they are still pending, or a
`MODE` that is made from the `Launches` and sees torch's functions.
"""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

from fastpatch.graphs.fusion.launches import Launches, Plan, Rules, first_of

_FILES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]


def _merged(tables: list[Rules]) -> Rules:
    operators = {operator for table in tables for operator in table}
    return {op: first_of(*(t[op] for t in tables if op in t)) for op in operators}


_PATTERNS = _merged([file.PATTERNS for file in _FILES if hasattr(file, "PATTERNS")])
_RULES = _merged([file.RULES for file in _FILES if hasattr(file, "RULES")])
_MODES = [file.MODE for file in _FILES if hasattr(file, "MODE")]


@contextlib.contextmanager
def fused(plan: Plan, *, poisons: bool = False) -> Iterator[None]:
    """Fuses what runs inside.

    With `poisons`, an output holds NaN until it is written, which exposes a reader that bypasses torch's operators.
    """
    with Launches(_PATTERNS, _RULES, plan, poisons=poisons) as launches, contextlib.ExitStack() as modes:
        for mode in _MODES:
            modes.enter_context(mode(launches))
        yield

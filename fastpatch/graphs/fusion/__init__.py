"""Rules over the operators of a recorded run, one a file. Watching every operator is slow, but a graph pays once.

A file gives up to three tables, which are asked in this order. `PAIRS` make one op of an operator and a held one that
feeds it. `PATTERNS` see operands while they are still pending, and `RULES` see written ones. With a `KIND`, a file
applies only where that kind of patch was asked for.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from fastpatch.graphs.fusion import (
    activation,
    adapter,
    add,
    attention,
    cache_write,
    eager_attention,
    experts,
    linear,
    norm,
    outer_product,
    quantized,
    recurrent,
    rope,
    routing,
    unread,
)
from fastpatch.graphs.fusion.barriers import Barriers
from fastpatch.graphs.fusion.launches import Launches, Plan, Rulebook, Rules, first_of
from fastpatch.programs.recorder import Recorder

# Where two files have a rule for one operator, the earlier is asked first.
_FILES = (
    activation,
    adapter,
    add,
    attention,
    cache_write,
    eager_attention,
    experts,
    linear,
    norm,
    outer_product,
    quantized,
    recurrent,
    rope,
    routing,
    unread,
)
_MODES = attention.DecodeAttention, Barriers, eager_attention.WeightedValues  # Each is made from the Launches.
_running: ContextVar[Launches | None] = ContextVar("fastpatch_launches", default=None)


def _merged(tables: list[Rules]) -> Rules:
    operators = {operator for table in tables for operator in table}
    return {op: first_of(*(t[op] for t in tables if op in t)) for op in operators}


@functools.cache
def _rulebook(kinds: frozenset[str] | None) -> Rulebook:
    files = [file for file in _FILES if kinds is None or not hasattr(file, "KIND") or file.KIND in kinds]
    pairs, patterns, rules = (
        _merged([getattr(file, name, {}) for file in files]) for name in ("PAIRS", "PATTERNS", "RULES")
    )
    return Rulebook(pairs, patterns, rules, kinds)


@contextlib.contextmanager
def fused(plan: Plan, *, poisons: bool = False) -> Iterator[None]:
    """Fuses what runs inside.

    With `poisons`, an output holds NaN until it is written, which exposes a reader that bypasses torch's operators.
    """
    launches = Launches(_rulebook(plan.kinds), plan, poisons=poisons)
    plan.launched.clear()
    with Recorder(plan.launched), launches, contextlib.ExitStack() as stack:
        stack.callback(_running.reset, _running.set(launches))
        for mode in _MODES:
            stack.enter_context(mode(launches))
        yield


def running() -> Launches:
    """Those of the fused run that the caller is in."""
    launches = _running.get()
    assert launches
    return launches


@contextlib.contextmanager
def limited_to(kinds: frozenset[str] | None) -> Iterator[None]:
    """Inside a fused run, applies only the rules of these kinds for a while. None stands for all."""
    if (launches := _running.get()) is None:
        yield
        return
    outer = launches.switch_to(_rulebook(kinds))
    yield
    launches.switch_to(outer)

"""Looks through a forward, also where no probe goes, for code that a deferred result must not meet.

A deferred step reads its operands late, so nothing may change them in place. And autograd functions, reentrant
checkpointing among them, give no gradient to an argument that is not a real tensor.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

from fastpatch.guards.origins import is_plumbing
from fastpatch.patching.probing.verdict import Unrecognised
from fastpatch.patching.swap import stock_class

_NEVER_TENSORS = ("BUILD_TUPLE", "BUILD_LIST")  # as in `outputs += (weights,)`


def require_safe_to_defer(module: nn.Module, until: str | None = None) -> None:
    """Refuses a module whose forward has a hazard, before its first use of the global `until` if that is given."""
    for name, child in module.named_children():
        if vars(child).get("inplace"):
            raise Unrecognised(f"its {name} works in place")
    pending, seen = [(stock_class(module).forward, until)], set()
    while pending:
        function, end = pending.pop()
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function) or function in seen or is_plumbing(function.__globals__.get("__name__")):
            continue
        seen.add(function)
        steps = list(_steps(function.__code__))
        steps = steps[: next((index for index, step in enumerate(steps) if end and step.argval == end), None)]
        for before, step in itertools.pairwise(steps[:1] + steps):  # on Python 3.10, the first step counts too
            if hazard := _hazard(before, step):
                raise Unrecognised(f"its {function.__name__} {hazard}")
            if step.opcode in dis.hasname:
                scopes = function.__globals__, vars(module), *map(vars, stock_class(module).__mro__)
                pending += [(scope[step.argval], end) for scope in scopes if inspect.isroutine(scope.get(step.argval))]


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if step.opname == "KW_NAMES" and step.arg is not None:  # which Python 3.11 does not look up
            step = step._replace(argval=code.co_consts[step.arg])
        yield from _steps(step.argval) if isinstance(step.argval, CodeType) else [step]


def _hazard(before: dis.Instruction, step: dis.Instruction) -> str | None:
    name = step.argval if step.opcode in dis.hasname else ""
    keywords = step.argval if step.opcode in dis.hasconst and isinstance(step.argval, tuple) else ()
    is_augmented = step.opname.startswith("INPLACE_") or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
    if (
        (name.endswith("_") and not name.endswith("__"))
        or (is_augmented and before.opname not in _NEVER_TENSORS)
        or (step.opname in ("STORE_SUBSCR", "STORE_SLICE") and not _is_string(before))
        or any(keyword in ("inplace", "out") for keyword in keywords)
    ):
        return "may change a tensor in place"
    if name in ("apply", "checkpoint", "checkpoint_sequential"):
        return f"calls {name}, which needs real tensors"
    return None


def _is_string(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and isinstance(step.argval, str)

"""Records which of a model's own functions and lines a probe runs."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import nn

from fastpatch.compat import modeling
from fastpatch.patching.guards import SCALARS, differs
from fastpatch.patching.overlay import real_globals

_LIBRARIES = sys.stdlib_module_names | {"torch", "fastpatch"}
_INTERRUPTIONS = ("__del__", "__torch_dispatch__", "_find_and_load")  # what runs below these is not the model's doing


def is_library(module_name: str | None) -> bool:
    """Whether code from this Python module is taken as it is, as opposed to being part of a model."""
    name = module_name or ""
    return name.partition(".")[0] in _LIBRARIES or name.startswith(("namedtuple_", *modeling.PLUMBING))


def names_in(code: CodeType) -> set[str]:
    """The code's own name, and every global and attribute that it could read. Strings count, for getattr's sake."""
    return {code.co_name, *code.co_names, *strings_in(code)}


def strings_in(code: CodeType) -> set[str]:
    return {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}


@dataclass
class Function:
    """What one function did over all its calls."""

    code: CodeType
    scope: dict[str, Any]
    steady: dict[str, object]  # the arguments that were always a module, or always the same scalar
    lines: set[int] = field(default_factory=set)

    def on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self.lines.add(frame.f_lineno)
        return self.on_line


class Trace:
    """A context manager, which may be entered many times. It sets the thread's trace function meanwhile."""

    def __init__(self) -> None:
        self._functions: dict[tuple[CodeType, int], Function] = {}

    def __iter__(self) -> Iterator[Function]:
        return iter(self._functions.values())

    def __enter__(self) -> "Trace":
        self._outer, self._entered_from = sys.gettrace(), sys._getframe(1)
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer)
        del self._entered_from

    def names(self) -> set[str]:
        return {name for function in self for name in names_in(function.code)}

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if is_library(frame.f_globals.get("__name__")) or self._is_interruption(frame):
            return None
        scope = real_globals(frame.f_globals)
        given: dict[str, object] = {
            name: nn.Module if isinstance(value, nn.Module) else value
            for name, value in frame.f_locals.items()
            if isinstance(value, (nn.Module, *SCALARS))
        }
        function = self._functions.setdefault((frame.f_code, id(scope)), Function(frame.f_code, scope, given))
        function.steady = {
            name: value for name, value in function.steady.items() if name in given and not differs(given[name], value)
        }
        return function.on_line

    def _is_interruption(self, frame: FrameType | None) -> bool:
        collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]  # a profiler's, for one
        while frame is not None and frame is not self._entered_from:
            if frame.f_code.co_name in _INTERRUPTIONS or frame.f_code in collectors:
                return True
            frame = frame.f_back
        return False

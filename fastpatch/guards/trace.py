"""Records which functions and lines of a model run."""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastpatch.guards.origins import Origin, origin_of
from fastpatch.guards.snapshots import SCALARS, differs

_INTERRUPTIONS = ("__del__", "_find_and_load")  # what runs below these is not the model's doing
_MESSENGERS = ("logging", "warnings", "_py_warnings")  # nor are the handlers that a library's message reaches


def names_in(code: CodeType) -> set[str]:
    """The code's own name, and every global and attribute that it could read. Strings count, for getattr's sake."""
    return {code.co_name, *code.co_names, *strings_in(code)}


def strings_in(code: CodeType) -> set[str]:
    return {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}


def is_signal_handler(frame: FrameType) -> bool:
    """Python hands a signal's handler the frame that it interrupts, which is also the handler's caller."""
    values = [x for value in frame.f_locals.values() for x in (value if type(value) is tuple else (value,))]
    return frame.f_back is not None and any(value is frame.f_back for value in values)


@dataclass
class Function:
    """What one function did over all its calls. Of plumbing, only the code and the globals are noted."""

    code: CodeType
    scope: dict[str, Any]
    steady: dict[str, object] = field(default_factory=dict)  # the arguments that were always a module, or one scalar
    lines: set[int] = field(default_factory=set)
    arguments: set[int] = field(default_factory=set)  # the ids of all the objects that it was given, but for tensors

    @property
    def origin(self) -> Origin:
        return origin_of(self.scope.get("__name__"))

    def on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self.lines.add(frame.f_lineno)
        return self.on_line


def active_trace() -> "Trace | None":
    """The one that watches this thread. Python that is skipped meanwhile must be added to it."""
    found = getattr(sys.gettrace(), "__self__", None)
    return found if type(found) is Trace else None


class Trace:
    """A context manager, which may be entered many times. It sets the thread's trace function meanwhile."""

    def __init__(self) -> None:
        self.functions: dict[tuple[CodeType, int], Function] = {}

    def __iter__(self) -> Iterator[Function]:
        """Gives the model's own functions, without the plumbing."""
        return (function for function in self.functions.values() if function.origin > Origin.PLUMBING)

    def __enter__(self) -> "Trace":
        self._outer, self._entered_from = sys.gettrace(), sys._getframe(1)
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer)
        del self._entered_from

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        sys.settrace(self._outer)
        try:
            yield
        finally:
            sys.settrace(self._on_call)

    def add(self, functions: Iterable[Function]) -> None:
        """Takes functions of libraries that a program has stood for."""
        for function in functions:
            self.functions.setdefault((function.code, id(function.scope)), Function(function.code, function.scope))

    def names(self) -> set[str]:
        return {name for function in self for name in names_in(function.code)}

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if (origin := origin_of(frame.f_globals.get("__name__"))) is Origin.FRAMEWORK:
            return None
        scope = getattr(frame.f_globals, "real", frame.f_globals)  # behind those of a copy that a patch runs
        function = self.functions.get(key := (frame.f_code, id(scope)))
        if function is None and self._is_interruption(frame):
            return None
        if origin is Origin.PLUMBING:
            self.functions[key] = function or Function(frame.f_code, scope)
            return None
        variables = frame.f_locals
        given: dict[str, object] = {
            name: nn.Module if isinstance(value, nn.Module) else value
            for name, value in variables.items()
            if isinstance(value, (nn.Module, *SCALARS))
        }
        function = self.functions[key] = function or Function(frame.f_code, scope, given)
        function.steady = {
            name: value for name, value in function.steady.items() if name in given and not differs(given[name], value)
        }
        function.arguments.update(id(value) for value in variables.values() if not isinstance(value, Tensor))
        return function.on_line

    def _is_interruption(self, frame: FrameType | None) -> bool:
        collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]  # a profiler's, for one
        while frame is not None and frame is not self._entered_from:
            code = frame.f_code
            if code.co_name in _INTERRUPTIONS or code in collectors or frame.f_globals.get("__name__") in _MESSENGERS:
                return True
            if code.co_name == "__torch_dispatch__" and isinstance(frame.f_locals.get("self"), TorchDispatchMode):
                return True
            frame = frame.f_back
        return False

"""Runs a stock forward with a few of the names that it uses redirected, for one call and without changing anything.

The stock code keeps deciding what happens, so a fusion has to know only the steps that it replaces.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any


class Overlay:
    """Passes for `module`, except in the attributes given."""

    def __init__(self, module: Any, /, **attributes: Any) -> None:
        self.__dict__.update(attributes, _overlaid=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._overlaid, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance and super()
        return type(self._overlaid)


class _Globals(dict[str, Any]):
    """Reads through to the real globals, so that later changes to them are followed."""

    real: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.real[name]


@functools.cache
def scope_of(function: Any) -> dict[str, Any]:
    """The globals of the function inside any decorators."""
    return getattr(inspect.unwrap(function), "__globals__", {})


def globals_used(function: Any) -> dict[str, Any]:
    """The globals that a function's body names, with their values."""
    body = inspect.unwrap(function)
    if not isinstance(body, FunctionType):
        return {}
    return {name: body.__globals__[name] for name in body.__code__.co_names if name in body.__globals__}


@functools.lru_cache(maxsize=256)
def with_globals(function: Any, *replacements: tuple[str, Any]) -> Callable[..., Any]:
    """A copy of `function` that sees other values for some globals. Its decorators are copied around it."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        rebound = CellType(with_globals(inner, *replacements))
        closure = closure and tuple(rebound if cell == CellType(inner) else cell for cell in closure)
    else:
        # The interpreter reads these two without __missing__.
        scope = _Globals(replacements, __builtins__=scope["__builtins__"], __name__=scope["__name__"])
        scope.real = function.__globals__
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

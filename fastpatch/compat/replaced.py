"""Users replace the functions of transformers and torch in place. Our code may stand in only for an original."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

_AUTHORS = ("transformers.", "torch.", "kernels.", "contextlib")  # of its functions, and of their decorators


def is_replaced(function: Any) -> bool:
    """Whether other code has taken the place of a function or a method, or wraps it. One that is absent is not.

    A wrapper can copy a function's name and module, but not its globals.
    """
    function = getattr(function, "__func__", function)
    while type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(_AUTHORS):
        function = getattr(function, "__wrapped__", None)
    return function is not None and type(function) is not BuiltinFunctionType

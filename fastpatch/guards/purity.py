"""Which of Python's, torch's and NumPy's own objects the user's code may use and still be skipped.

These are lists of what is known to be harmless. Anything else, such as a clock, a file, a generator of random numbers
or a context variable, may give another answer on the next call, or do something that a replay would leave out.
"""

import functools
import inspect
import logging
import numbers
import re
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from fastpatch.guards.origins import Origin, home_of, origin_of
from fastpatch.guards.snapshots import CONTAINERS, LARGEST_BY_VALUE, LONGEST, SCALARS, is_array

IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags of a class

_PURE_MODULES = re.compile(
    r"_?(abc|argparse|bisect|builtins|cmath|collections|contextlib|copy|dataclasses|enum|fractions|functools|heapq"
    r"|inspect|itertools|math|numbers|operator|re|string|types|typing|typing_extensions|packaging|triton)($|\.)"
    r"|numpy($|\.(_?core|lib|linalg))|fastpatch\."
    r"|torch\.(nn|functional|_tensor|_ops|_C\._(nn|linalg|fft|special)|amp|cuda\.amp|compiler|jit|_jit_internal"
    r"|autograd\.(function|grad_mode)|utils\.(checkpoint|_pytree)|distributions)($|\.)"
)
# torch's functions and classes outside those modules that only make tensors, or ask what a graph's key holds.
_PURE_IN_TORCH = re.compile(
    r"_VariableFunctions|TensorBase|_?FunctionBase|_TensorMeta|\w*Tensor$|Size$|device$|dtype$|[fi]info$|_assert$"
    r"|is_(tensor|grad_enabled|autocast_enabled|available|initialized|current_stream_capturing|in_onnx_export)$"
    r"|get_(autocast_\w*dtype|default_dtype|device_capability)$|current_device$"
)
IMPURE_BUILTINS = frozenset(
    {"print", "input", "open", "exec", "eval", "globals", "locals", "vars", "id", "breakpoint", "__import__"}
)
_LOGGING = frozenset({"debug", "info", "warning", "warn", "error", "exception", "critical", "log"})
# Classes written in C whose instances cannot change, or whose state the walk can see.
_TRANSPARENT = frozenset(
    {*SCALARS, *CONTAINERS, object, OrderedDict, defaultdict, types.SimpleNamespace, complex, range, slice, re.Pattern}
    | {types.EllipsisType, types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType}
    | {types.MethodDescriptorType, types.CellType, types.MethodType, types.GenericAlias, types.UnionType}
    | {functools.partial, property, staticmethod, classmethod, type(inspect.ArgInfo.args)}
    | {torch.Size, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
)


def _is_pure(definition: Any, home: str) -> bool:
    """Takes a function or a class."""
    name = getattr(definition, "__qualname__", "")
    if origin_of(home) is not Origin.FRAMEWORK:
        return not isinstance(definition, types.BuiltinFunctionType)  # an extension's code cannot be traced
    if home == "builtins" and name in IMPURE_BUILTINS:
        return False
    return bool(_PURE_MODULES.match(home) or (home.startswith("torch") and _PURE_IN_TORCH.match(name)))


def _is_written_in_c(cls: type) -> bool:
    has_own_allocator = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & IMMUTABLE_TYPE) or has_own_allocator


def has_hidden_state(cls: type) -> bool:
    """Whether an instance may hold, or do, more than its attributes and items show."""
    return any(
        base not in _TRANSPARENT and (_is_written_in_c(base) or not _is_pure(base, base.__module__))
        for base in cls.__mro__
        if base.__module__ != "typing"
    )


def is_opaque(value: Any, names: Set[str]) -> bool:
    """Whether code that has these names in it cannot be skipped if it uses this value."""
    numpy: Any = sys.modules.get("numpy")
    if isinstance(value, Tensor):
        return False  # that depends on its device
    if is_array(value):
        return value.size > LARGEST_BY_VALUE or value.dtype.hasobject
    if isinstance(value, types.ModuleType | numbers.Number) or (numpy and isinstance(value, numpy.ufunc | numpy.dtype)):
        return False
    if isinstance(value, CONTAINERS) and len(value) > LONGEST:
        return not isinstance(value, tuple | frozenset)
    if isinstance(value, logging.Logger):  # transformers' warning_once has had its one effect
        return not _LOGGING.isdisjoint(names)
    if isinstance(value, type):
        return not _is_pure(value, value.__module__)
    if isinstance(value, functools._lru_cache_wrapper):  # its result may be an object that the walk never meets
        return origin_of(home_of(value.__wrapped__)) is Origin.USER
    if isinstance(value, types.FunctionType):
        return "__wrapped__" not in vars(value) and not _is_pure(value, home_of(value))
    if isinstance(value, types.BuiltinFunctionType):
        is_method = not isinstance(value.__self__, types.ModuleType | types.NoneType) and not value.__module__
        return not is_method and not _is_pure(value, value.__module__ or "")  # a method's object is judged itself
    if hasattr(type(value), "__members__"):  # an enumeration
        return False
    return has_hidden_state(type(value)) and not (inspect.isroutine(value) and _is_pure(value, value.__module__))

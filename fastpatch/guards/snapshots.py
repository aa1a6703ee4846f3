"""Copies of values, which equal a live value for as long as code would read the same from it.

Containers are copied, so a change in place shows, and so that an equal container in their place does no harm. Other
objects count by identity, and their attributes are guarded apart. Comparing plain data then runs wholly in C.
"""

import enum
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import Field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

SCALARS = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)
CONTAINERS = (dict, list, set, deque, tuple, frozenset)
LONGEST = 4096  # Of a longer container, such as a vocabulary, only the length is watched.
LARGEST_BY_VALUE = 1024  # values of an array on the host
_BY_EQUALITY = (*SCALARS, type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, CodeType, Field, frozenset)


class Absent(enum.Enum):
    """The value of an attribute that is not there."""

    ABSENT = 0


ABSENT = Absent.ABSENT


def differs(found: object, value: object) -> bool:
    return type(found) is not type(value) or found != value


def is_plain_data(value: object) -> bool:
    """Whether this is a scalar, or containers of nothing else."""
    if isinstance(value, dict):
        return all(map(is_plain_data, value.items()))
    if isinstance(value, CONTAINERS):
        return all(map(is_plain_data, value))
    return isinstance(value, SCALARS)


def is_array(value: object) -> bool:
    """Whether this is NumPy's. What was never imported has no instances."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def can_change_in_place(value: object) -> bool:
    """Whether a value may come to differ from its snapshot though nobody assigns to the name that holds it."""
    if isinstance(value, tuple):
        return any(map(can_change_in_place, value))
    return isinstance(value, (dict, list, set, deque, Tensor, functools.partial)) or is_array(value)


class SameObject:
    """Equals one object. It keeps that alive only if the object takes no weak reference."""

    def __init__(self, value: object) -> None:
        try:
            self._value: Callable[[], object] = weakref.ref(value)
        except TypeError:
            self._value = lambda: value

    def __eq__(self, other: object) -> bool:
        return other is not None and other is self._value()


class SameView:
    """Equals the values of its type for which `view` gives the same as it did for the first."""

    def __init__(self, value: object, view: Callable[[Any], object], copy: Callable[[Any], Any] = lambda x: x) -> None:
        self._type, self._view, self._seen = type(value), view, copy(view(value))

    def __eq__(self, other: object) -> bool:
        return type(other) is self._type and self._seen == self._view(other)


def snapshot(value: Any, of_tensor: Callable[[Tensor], object] = SameObject, outer: tuple[int, ...] = ()) -> Any:
    """Compare it with the live value on the right. `outer` has the ids of the containers that lead here."""
    if isinstance(value, _BY_EQUALITY):
        return value
    if isinstance(value, Tensor):
        return of_tensor(value)
    if id(value) in outer:
        return SameObject(value)
    inner = functools.partial(snapshot, of_tensor=of_tensor, outer=(*outer, id(value)))
    if isinstance(value, functools.partial):  # switching checkpointing on makes an equal one each time
        return SameView(value, lambda x: (x.func, x.args, x.keywords), inner)
    if is_array(value) and value.size <= LARGEST_BY_VALUE:
        return SameView(value, lambda x: (x.shape, x.dtype, x.tobytes()))
    if not isinstance(value, CONTAINERS):
        return SameObject(value)
    if len(value) > LONGEST:
        return SameView(value, len)
    if isinstance(value, dict):
        return {key: inner(item) for key, item in list(dict.items(value))}
    if isinstance(value, set):
        return set(value)
    return next(kind for kind in CONTAINERS if isinstance(value, kind))(map(inner, value))

"""Copies of one module for a probe to run, through which the real one cannot be changed."""

import collections
import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import kernels, modeling
from fastpatch.guards.origins import is_plumbing
from fastpatch.guards.vouch import effect_outside
from fastpatch.patching.hooks import TWIN
from fastpatch.patching.probing.verdict import own_state
from fastpatch.patching.swap import stock_class

_DEPTH = 4  # of containers and objects inside each other
EFFECT = "_fastpatch_effect"  # on a stand-in: what its code may do outside it, which rules a probe out, or None
_effects: ContextVar[dict[nn.Module, str | None]] = ContextVar("fastpatch_effects")


@contextlib.contextmanager
def remembering_effects() -> Iterator[None]:
    """While no code changes, each module is searched for effects only once."""
    token = _effects.set({})
    try:
        yield
    finally:
        _effects.reset(token)


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=torch.float32).to(dtype)


def stand_in(module: nn.Module, dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
    """A stock twin with the module's settings, random CPU tensors, and no hooks or children."""
    twin = object.__new__(stock_class(module))
    nn.Module.__init__(twin)
    for name, value in own_state(module).items():
        is_bound_here = inspect.ismethod(value) and value.__self__ is module
        vars(twin)[name] = value.__func__.__get__(twin) if is_bound_here else private_copy(value)
    vars(twin).update({TWIN: True, **kernels.stock_functions(module)}, training=training, gradient_checkpointing=False)
    for mine, theirs in ((twin._parameters, module._parameters), (twin._buffers, module._buffers)):
        for name, tensor in theirs.items():
            mine[name] = None if tensor is None else noise(*tensor.shape, dtype=dtype)
    effects = _effects.get({})
    if module not in effects:
        # A layer's warnings are in branches that a probe seldom takes, and its own code keeps running under a patch.
        effects[module] = effect_outside(twin, allows_messages=bool(module._modules))
    vars(twin)[EFFECT] = effects[module]
    return twin


def _is_record(value: object) -> bool:
    """Whether this is an object of the user's that is nothing but its attributes."""
    cls = type(value)
    if cls.__new__ is not object.__new__ or is_plumbing(cls.__module__):
        return cls is SimpleNamespace
    is_special = isinstance(value, nn.Module) or modeling.is_config(value)
    return hasattr(value, "__dict__") and not (is_special or hasattr(cls, "__del__") or hasattr(cls, "__slots__"))


def private_copy(value: Any, depth: int = _DEPTH) -> Any:
    """A copy of the containers and records in `value`, and of its small CPU tensors."""
    if not depth:
        return value
    if type(value) is Tensor and value.is_cpu and value.numel() <= 2**16:
        return value.detach().clone()
    if type(value) is tuple:
        return tuple(private_copy(item, depth - 1) for item in value)
    if isinstance(value, dict | list | set | collections.deque):
        made = copy.copy(value)
        if isinstance(made, dict | list):
            for key, item in list(made.items() if isinstance(made, dict) else enumerate(made)):
                if (inner := private_copy(item, depth - 1)) is not item:
                    made[key] = inner
        return made
    if _is_record(value):
        record = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
        vars(record).update({name: private_copy(item, depth - 1) for name, item in vars(value).items()})
        return record
    return value


def state_of(value: Any, depth: int = _DEPTH + 1) -> object:
    """Differs after any change to a stand-in's attributes, or to what `private_copy` made for it."""
    items: Iterable[Any] = ()
    if isinstance(value, Tensor):
        return id(value), not value.is_inference() and value._version
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, tuple | list | set | collections.deque):
        items = value
    elif depth > _DEPTH or _is_record(value):
        items = vars(value).values()
    return id(value), depth and [state_of(item, depth - 1) for item in items]

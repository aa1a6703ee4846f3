"""Results that are put off, so that the step which uses them can fuse with the step that makes them."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.patching.overlay import Overlay

_CONTAINERS = (tuple, list, dict)
_BOUND = (MethodType, functools.partial)


class _Waiting(threading.local):
    """This thread's deferred results that may have yet to read their operands."""

    def __init__(self) -> None:
        self.results: list[weakref.ref[Deferred]] = []


_waiting = _Waiting()


class Deferred:
    """Stands for a tensor inside a stock forward. Any use that it cannot fuse with gets the stock tensor."""

    _value: Tensor | None = None
    _operands: tuple[Tensor, ...] = ()

    def wait_with(self, *operands: Tensor) -> None:
        """Notes what this will read later. It is computed first if code that may change one of those is handed it."""
        self._operands, self._version = operands, sum(map(_version_of, operands))
        _waiting.results = [*(x for x in _waiting.results if x() is not None), weakref.ref(self)]

    def require_unchanged(self) -> None:
        """The last defence against a change in place, by a child that was not handed the tensor, but had kept it."""
        if sum(map(_version_of, self._operands)) != self._version:
            raise RuntimeError(
                "fastpatch: a tensor was changed in place before the fused step that reads it; "
                "leave the module around that change out, with patch_model(model, exclude=...)"
            )

    def compute(self) -> Tensor:
        raise NotImplementedError

    def fuse(self, operation: str, other: Any) -> Any:
        """The result of "add" or "mul" with `other`, or None if the two do not fuse."""
        return None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self.compute()
        return self._value

    def _combine(self, operation: str, other: Any) -> Any:
        fused = self.fuse(operation, other)
        return getattr(operator, operation)(self.value(), resolve(other)) if fused is None else fused

    def __add__(self, other: Any) -> Any:
        return self._combine("add", other)

    def __mul__(self, other: Any) -> Any:
        return self._combine("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("add", "mul") and len(args) == 2 and not kwargs and isinstance(args[1], Deferred):
            return args[1]._combine(name, args[0])
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return func(*args, **kwargs)


_RESOLVED = (Deferred, *_CONTAINERS)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.value(), name)(*map(resolve, args))


# Python looks operators up on the class, past __getattr__.
_OPERATORS = """sub rsub truediv rtruediv floordiv rfloordiv mod rmod pow rpow matmul rmatmul neg pos abs bool float
    iadd imul isub itruediv eq ne lt le gt ge getitem setitem len iter"""
for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))


def resolve(value: Any) -> Any:
    """`value` with tensors for its deferred results. A container that has none stays the same object."""
    if isinstance(value, Deferred):
        return value.value()
    if isinstance(value, _CONTAINERS) and _holds_deferred(value):
        return tree_map_only(Deferred, Deferred.value, value) if type(value) is not tuple else (*map(resolve, value),)
    return value


def _holds_deferred(container: Any) -> bool:
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, Deferred) or (isinstance(item, _CONTAINERS) and _holds_deferred(item)):
            return True
    return False


def call_with_tensors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with tensors for any deferred results."""
    for name, value in kwargs.items():
        if isinstance(value, _RESOLVED):
            kwargs[name] = resolve(value)
    args = (*map(resolve, args),)
    for reference in _waiting.results:
        if (result := reference()) is not None and result._value is None:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if any(_is_alias_of(x, operand) for x in given for operand in result._operands):
                result.value()
    return function(*args, **kwargs)


def _version_of(x: Tensor) -> int:
    """A count of changes in place. Inference mode keeps none."""
    return 0 if x.is_inference() else x._version


class Shield(Overlay):
    """An overlay that keeps deferred results from the real modules and methods that a forward reaches through it."""

    def __getattr__(self, name: str) -> Any:
        return _shielded(getattr(self._overlaid, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._overlaid, name, resolve(value))

    def __getitem__(self, key: Any) -> Any:
        return _shielded(self._overlaid[key])

    def __iter__(self) -> Iterator[Any]:
        return map(_shielded, self._overlaid)

    def __len__(self) -> int:
        return len(self._overlaid)

    def __bool__(self) -> bool:
        return bool(self._overlaid)

    @property
    def forward(self) -> Any:
        return _shielded(self._overlaid.forward)


def _shielded(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return Shield(value, call_with_tensors)
    return functools.partial(call_with_tensors, value) if isinstance(value, _BOUND) else value


def is_plain(x: Any) -> bool:
    """Whether a fusion may take this. Subclasses and tracers' proxies keep the stock steps."""
    return type(x) is Tensor and x.dtype in FLOAT_TYPES and not x.is_nested and x.dim() > 0


def is_like(other: Any, x: Tensor) -> bool:
    return is_plain(other) and other.dtype is x.dtype and other.shape == x.shape and other.device == x.device

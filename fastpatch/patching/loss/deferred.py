"""A result that is put off, and stands for its tensor in any use that it cannot follow."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

_CONTAINERS = (tuple, list, dict)


class Deferred:
    """Stands for a tensor inside a stock forward. Any use that it cannot fuse with gets the stock tensor."""

    _value: Tensor | None = None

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

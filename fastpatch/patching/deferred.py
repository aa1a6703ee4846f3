"""Results that are put off, so that the step which uses them can fuse with the step that makes them."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpatch.ops.core.dispatch import FLOAT_TYPES, is_intercepted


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
_OPERATORS = "sub rsub truediv rtruediv pow matmul rmatmul neg iadd imul isub eq ne lt le gt ge getitem setitem len"
for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))


def resolve(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.value()
    return type(value)(map(resolve, value)) if type(value) in (tuple, list) else value


def is_plain(x: Any) -> bool:
    """Whether a fusion may take this. Subclasses and tracers' proxies keep the stock steps."""
    return type(x) is Tensor and x.dtype in FLOAT_TYPES and not x.is_nested and x.dim() > 0


def is_like(other: Any, x: Tensor) -> bool:
    return is_plain(other) and other.dtype is x.dtype and other.shape == x.shape and other.device == x.device


def is_cpu_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a forward got a single token on the CPU, where a fusion saves nothing and its bookkeeping shows."""
    x = args[0] if args else next(iter(kwargs.values()), None)
    is_step = type(x) is Tensor and x.is_cpu and x.dim() > 1 and not x.is_nested and x.shape[1] == 1
    return is_step and not is_intercepted()

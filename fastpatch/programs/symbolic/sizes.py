"""Integers that remember how they follow from the shapes of tensors.

Arithmetic on them becomes a statement of the trace, and a comparison becomes a guard. Any other use, as in `range` or
with a float, gets the plain number and guards that it stays the same. torch's own symbolic shapes take a third of a
second for each layer, as they infer every result's shape. Here a shape is simply read again when the program runs.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from fastpatch.programs.symbolic.source import Source

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_ON_THE_NUMBER = """index int float hash repr str format abs round ceil floor trunc bit_length truediv rtruediv pow rpow
    divmod rdivmod lshift rlshift rshift rrshift and rand or ror xor rxor"""


class Size(torch.SymInt):
    """torch's functions take a SymInt in the place of an int, and hand it to the tracer untouched."""

    def __init__(self, source: Source, expression: str, number: int, *, is_width: bool = False) -> None:
        self.source, self.name, self.number = source, source.size(expression), number
        self.is_width = is_width  # It counts features, which are the same in every call.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return int

    def fixed(self) -> int:
        """The number, which the program then requires."""
        self.source.guard(f"{self.name} == {self.number}")
        self.source.fixes_a_length |= not self.is_width
        return self.number

    def __bool__(self) -> bool:
        return self != 0  # type: ignore[return-value]

    def __neg__(self) -> "Size":
        return Size(self.source, f"-{self.name}", -self.number, is_width=self.is_width)


def _parts(x: Any) -> tuple[str, int]:
    return (x.name, x.number) if type(x) is Size else (repr(x), x)


def _binary(name: str, symbol: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    function = getattr(operator, name)

    def method(size: Size, other: Any) -> Any:
        if type(other) not in (Size, int, bool, float):
            return NotImplemented
        if type(other) is float:
            return function(other, size.fixed()) if is_reflected else function(size.fixed(), other)
        (left, a), (right, b) = map(_parts, (other, size) if is_reflected else (size, other))
        if name in _ARITHMETIC:
            is_width = size.is_width and (type(other) is not Size or other.is_width)
            return Size(size.source, f"{left} {symbol} {right}", function(a, b), is_width=is_width)
        if left != right:
            size.source.guard(f"{left} {symbol if function(a, b) else _OPPOSITES[symbol]} {right}")
        return function(a, b)

    return method


def _on_the_number(name: str) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        numbers = [other.fixed() if type(other) is Size else other for other in others]
        number = float(size.fixed()) if any(type(x) is float for x in numbers) else size.fixed()
        return getattr(number, name)(*numbers)

    return method


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Size, f"__{_name}__", _binary(_name, _symbol, is_reflected=False))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Size, f"__r{_name}__", _binary(_name, _symbol, is_reflected=True))
for _name in _ON_THE_NUMBER.split():
    _method = f"__{_name}__" if hasattr(int, f"__{_name}__") else _name
    setattr(Size, _method, _on_the_number(_method))


class Shape(tuple[Any, ...]):
    """Stands for a torch.Size, which cannot hold these."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> "Shape":
        return Shape((*self, *other))

    def numel(self) -> Any:
        return functools.reduce(operator.mul, self) if self else 1

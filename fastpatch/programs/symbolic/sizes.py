"""Integers that remember how they follow from the shapes of tensors.

Arithmetic on them becomes a statement of the trace, and a comparison becomes a guard. Any other use, as in `range` or
with a float, gets the plain number and guards that it stays the same. torch's own symbolic shapes take a third of a
second for each layer, as they infer every result's shape. Here a shape is simply read again when the program runs.

A number that the code is given, such as a timestep, is followed in the same way, and through arithmetic in floats too.
"""

import functools
import gc
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastpatch.programs.symbolic.source import Source

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_ON_THE_NUMBER = """index int float hash repr str format abs round ceil floor trunc bit_length is_integer pow rpow
    divmod rdivmod lshift rlshift rshift rrshift and rand or ror xor rxor"""


class _Number:
    def __init__(
        self, source: Source, expression: str, number: Any, *, is_width: bool = False, is_given: bool = False
    ) -> None:
        self.source, self.name, self.number = source, source.size(expression), number
        self.is_width = is_width  # It counts features, which are the same in every call.
        self.is_given = is_given  # It follows from a number among the arguments.
        if is_given:
            source.given_numbers.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.number)

    def fixed(self) -> Any:
        """The number, which the program then requires."""
        self.source.guard(f"{self.name} == {_parts(self.number)[0]}")
        self.source.fixes_a_length |= not self.is_width
        return self.number

    def __bool__(self) -> bool:
        return self != 0  # type: ignore[return-value]

    def __neg__(self) -> Any:
        return type(self)(self.source, f"-{self.name}", -self.number, is_width=self.is_width, is_given=self.is_given)


class Size(_Number, torch.SymInt):  # type: ignore[misc]
    """torch's functions take a SymInt in the place of an int, and hand it to the tracer untouched."""


class Real(_Number, torch.SymFloat):  # type: ignore[misc]
    """The same for a float."""


NUMBERS = Size, Real


def symbolic(source: Source, expression: str, number: float, **facts: bool) -> Size | Real:
    return (Real if type(number) is float else Size)(source, expression, number, **facts)


def take_back(source: Source) -> bool:
    """Puts plain numbers in the place of any stand-ins for given ones that the code has stored. True if there were any.

    Code may store one and still seem to keep no state, as by scaling an adapter for a call and then scaling it back.
    """
    alive, has_found = tuple(x for reference in source.given_numbers if (x := reference()) is not None), False
    for holder in gc.get_referrers(*alive) if alive else ():
        table = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
        for key, x in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if type(x) in NUMBERS and x.source is source:
                table[key], has_found = x.number, True
    return has_found


def _parts(x: Any) -> tuple[str, Any]:
    if type(x) in NUMBERS:
        return x.name, x.number
    return f"float('{x}')" if type(x) is float and not math.isfinite(x) else repr(x), x


def _binary(name: str, symbol: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    function = getattr(operator, name)

    def method(size: Size, other: Any) -> Any:
        if type(other) not in (*NUMBERS, int, bool, float):
            return NotImplemented
        is_given = size.is_given or getattr(other, "is_given", False)
        if (type(other) is float or name == "truediv") and not is_given:
            other = other.fixed() if type(other) in NUMBERS else other
            return function(other, size.fixed()) if is_reflected else function(size.fixed(), other)
        (left, a), (right, b) = map(_parts, (other, size) if is_reflected else (size, other))
        if name in _ARITHMETIC:
            is_width = size.is_width and (type(other) not in NUMBERS or other.is_width)
            expression = f"{left} {symbol} {right}"
            return symbolic(size.source, expression, function(a, b), is_width=is_width, is_given=is_given)
        if is_given:  # which may be NaN
            size.source.guard(f"({left} {symbol} {right}) is {function(a, b)}")
        elif left != right:
            size.source.guard(f"{left} {symbol if function(a, b) else _OPPOSITES[symbol]} {right}")
        return function(a, b)

    return method


def _on_the_number(name: str) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        numbers = [other.fixed() if type(other) in NUMBERS else other for other in others]
        number = float(size.fixed()) if any(type(x) is float for x in numbers) else size.fixed()
        return getattr(number, name)(*numbers)

    return method


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(_Number, f"__{_name}__", _binary(_name, _symbol, is_reflected=False))
for _name, _symbol in _ARITHMETIC.items():
    setattr(_Number, f"__r{_name}__", _binary(_name, _symbol, is_reflected=True))
for _name in _ON_THE_NUMBER.split():
    _method = f"__{_name}__" if hasattr(int, f"__{_name}__") else _name
    setattr(_Number, _method, _on_the_number(_method))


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

"""A layer's index, by which it finds its part of the cache. All else about two equal layers' code is the same.

So if the index serves nothing else, one layer's launches do for the other. The stand-ins here report any other use.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fastpatch.compat import caches
from fastpatch.compat.modeling import LAYER_INDEX
from fastpatch.compat.twins import twin_of

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor"
_OTHER_USES = (operator.index, operator.neg, abs, int, float, bool, hash, repr, format)


def index_of(layer: nn.Module) -> int | None:
    """None unless its modules name exactly one."""
    named = {index for module in layer.modules() if type(index := vars(module).get(LAYER_INDEX)) is int}
    return named.pop() if len(named) == 1 else None


def cached_for(cache: caches.Cache | None, index: int | None) -> list[Any]:
    """All that the cache holds for one layer."""
    if cache is None or index is None:
        return []
    own = [part.layers[index] for part in caches.parts_of(cache) if index < len(part.layers)]
    return [*own, cache.is_updated.get(index)] if caches.is_paired(cache) else own


class _Index:
    """It is no int, as a list would take one of those as a subscript without telling it."""

    def __init__(self, number: int, report: Callable[[], None]) -> None:
        self.number, self.report = number, report

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int


def watched_number(number: int, report: Callable[[], None]) -> Any:
    """A stand-in for any other int, which reports each use."""
    return _Index(number, report)


def is_watched_index(value: object) -> bool:
    """Whether this is the layer's own index, as a twin from `watched` has it."""
    return type(value) is _Index


def _add_use(function: Callable[..., Any], *, is_reflected: bool = False) -> None:
    """Gives the stand-in the special method behind this function."""

    def use(index: _Index, *others: Any) -> Any:
        # The cache only compares it with its number of layers, and `cached_for` shows what comes of that.
        if function not in _COMPARISONS or sys._getframe(1).f_globals.get("__name__") != caches.HOME:
            index.report()
        numbers = [other.number if type(other) is _Index else other for other in others]
        return function(*numbers, index.number) if is_reflected else function(index.number, *numbers)

    setattr(_Index, f"__{'r' * is_reflected}{function.__name__.rstrip('_')}__", use)


for _function in (*_COMPARISONS, *_OTHER_USES):
    _add_use(_function)
for _function in (*(getattr(operator, name) for name in _ARITHMETIC.split()), divmod):
    _add_use(_function)
    _add_use(_function, is_reflected=True)


class _ByIndex:
    """Stands for a cache's list or dictionary that has an item for each layer."""

    def __init__(self, items: Any, report: Callable[[], None]) -> None:
        self._items, self._report = items, report

    def _number(self, key: Any) -> Any:
        if type(key) is _Index:
            return key.number
        self._report()
        return key

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        return self._items[self._number(key)]

    def get(self, key: Any, default: Any = None) -> Any:
        return self._items.get(self._number(key), default)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._items[number := self._number(key)] is not value:
            self._report()
        self._items[number] = value

    def __iter__(self) -> Iterator[Any]:
        self._report()
        return iter(self._items)

    def __getattr__(self, name: str) -> Any:
        self._report()
        return getattr(self._items, name)


@contextlib.contextmanager
def watched(
    layer: nn.Module, index: int | None, cache: caches.Cache | None, report: Callable[[], None]
) -> Iterator[nn.Module]:
    """Gives a twin of the layer to call. It reports if it looks at its index, or at more of the cache than its part."""
    twin = twin_of(layer, keeps_wrapper=True)
    for module in twin.modules() if index is not None else ():
        if type(vars(module).get(LAYER_INDEX)) is int:
            vars(module)[LAYER_INDEX] = _Index(vars(module)[LAYER_INDEX], report)
    places = [] if cache is None else [(vars(part), "layers") for part in caches.parts_of(cache)]
    places += [(vars(cache), "is_updated")] if cache is not None and caches.is_paired(cache) else []
    originals = [table[name] for table, name in places]
    for (table, name), items in zip(places, originals, strict=True):
        table[name] = _ByIndex(items, report)
    before = [(table, table.copy()) for table, _ in places]
    try:
        yield twin
        if any(
            now.keys() != old.keys() or any(map(operator.is_not, now.values(), old.values())) for now, old in before
        ):
            report()
    finally:
        for (table, name), items in zip(places, originals, strict=True):
            table[name] = items

"""Guards on the code that a module's call can reach: its methods, and the globals and closure cells that they name."""

import contextlib
import functools
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

_ENTRY_POINTS = ("forward", "__call__")


def is_trusted(module_name: str | None) -> bool:
    """Whether code comes from torch, Triton or us, and so hides no setting of the model's."""
    return (module_name or "").partition(".")[0] in ("torch", "triton", "fastpatch", "builtins")


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that code uses, and its strings, which getattr may take as names."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    strings = frozenset(constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(*(x[0] for x in inner)), strings.union(*(x[1] for x in inner))


class CodeGuards:
    """Follows functions within their own file. Of one in another file, only the binding is guarded."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # all that the code might look up
        self.unvisited_data: list[Any] = []  # what it names besides functions, for the caller to guard
        self._seen: set[Any] = set()
        self._attributes: dict[tuple[int, str], tuple[Any, str]] = {}
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._values: list[Any] = []
        self._places: list[list[Any]] | None = None

    def hold(self) -> bool:
        return self._values == self._current()

    def _current(self) -> list[Any]:
        assert self._places is not None
        owners, attributes, scopes, names = self._places
        return [*map(getattr, owners, attributes), *map(dict.get, scopes, names)]

    def close(self) -> None:
        """Takes the values that `hold` compares with."""
        tables = self._attributes.values(), self._globals.values()
        self._places = [[place[side] for place in table] for table in tables for side in (0, 1)]
        self._values = [_Same(x) if isinstance(x, Tensor) else x for x in self._current()]

    def add_attribute(self, owner: Any, name: str) -> None:
        value, self._attributes[id(owner), name] = getattr(owner, name), (owner, name)
        if not isinstance(value, FunctionType):
            self.unvisited_data.append(value)

    def add_class(self, cls: type) -> None:
        if cls not in self._seen:
            self._seen.add(cls)
            for name in _ENTRY_POINTS:
                self._add_member(cls, name)

    def _add_member(self, cls: type, name: str) -> None:
        """In every base that has it, as super() may reach any."""
        for base in cls.__mro__:
            if name not in vars(base) or name.startswith("__") and name not in _ENTRY_POINTS:  # noqa: RUF021
                continue
            member = vars(base)[name]
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if name == "forward" or not is_trusted(base.__module__):
                self.add_attribute(base, name)
                self.add_attribute(cls, name)
                self.add_function(function, cls)

    def add_function(self, function: Any, cls: type | None = None) -> None:
        """`cls` is the class of its `self`."""
        if not isinstance(function, FunctionType) or (function, cls) in self._seen:
            return
        self._seen.add((function, cls))
        self.add_function(getattr(function, "__wrapped__", None), cls)
        names, strings = _names_in(function.__code__)
        self.names |= names | strings
        if is_trusted(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                self.add_attribute(cell, "cell_contents")
                self.add_function(cell.cell_contents, cls)
        scope = function.__globals__
        for name in names & scope.keys():
            self._globals[id(scope), name] = scope, name
            if not isinstance(value := scope[name], FunctionType):
                self.unvisited_data.append(value)
            elif value.__module__ == function.__module__:
                self.add_function(value)
        for name in names if cls else ():
            self._add_member(cls, name)  # type: ignore[arg-type]


class _Same:
    """Compares by identity, where == would compare a tensor's values."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return other is self._value

"""Finds all that some code can read, starting from its globals and from the modules that it runs on.

Python reads an attribute by its name, and code lists the names that it uses. So the walk takes each such name to be
read from every object that has it, and follows it there. That finds more than is really read, but never less.
"""

import functools
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._ops import OpOverload

from fastpatch.guards.lines import lines_of
from fastpatch.guards.origins import Origin, home_of, is_plumbing, origin_of
from fastpatch.guards.purity import IMMUTABLE_TYPE, has_hidden_state
from fastpatch.guards.snapshots import CONTAINERS, LONGEST, SCALARS, can_change_in_place
from fastpatch.guards.trace import Function, names_in
from fastpatch.ops.core.dispatch import PLAIN_TENSORS

TORCH_STATE = frozenset(vars(nn.Module())) - {"training"}
_IMPLICIT_NAMES = ("forward", "training", "__call__", "__getattr__", "__getitem__")


class Item(NamedTuple):
    """A step into a container."""

    key: Any


Step = str | Item  # a string is an attribute
Path = tuple[Step, ...]


def label_of(path: Path) -> str:
    """The last name in a path that a user would know."""
    names = [step for step in path if isinstance(step, str) and not step.startswith("__") and step != "cell_contents"]
    return names[-1] if names else "code"


@dataclass(eq=False, slots=True)
class Place:
    """An object that was reached, with the first way that led to it."""

    value: Any
    root: Any  # one of the walk's modules, a class, or the name of a Python module
    path: Path
    leads_to: list[tuple[str | None, "Place"]] = field(default_factory=list)  # by a name, or by any use of this one


class Namespace(NamedTuple):
    """The dictionary behind an object's, a class's or a Python module's attributes."""

    place: Place
    table: dict[str, Any]
    names: set[str]  # that may be read from it
    is_instance: bool = False  # A library may read an instance by a computed name too.
    skips_tables: bool = False  # The containers among plumbing's globals are its registries and caches.

    def read(self) -> list[str]:
        """Those of its names that it holds now."""
        found = self.names.intersection(self.table)
        if self.skips_tables:
            return [name for name in found if not can_change_in_place(self.table[name])]
        return list(found - TORCH_STATE if isinstance(self.place.value, nn.Module) else found)


class Scope:
    """Gives globals that belong to no imported module as attributes."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.__dict__ = table


class Walk:
    """Walks when it is made.

    It follows the code of the `functions`, which ran, and of any other function that it reaches and `also_follows`.
    `modules` are taken whole, with their hooks. With `descends`, so is every module that is reached.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        functions: Iterable[Function],
        *,
        descends: bool = False,
        also_follows: Callable[[FunctionType], bool] = lambda _: False,
    ) -> None:
        self.names = set(_IMPLICIT_NAMES)
        self.places: dict[int, Place] = {}
        self.modules: list[nn.Module] = []
        self.namespaces: list[Namespace] = []
        self.attributes: list[tuple[Place, str]] = []  # that no dictionary holds: slots, cells and a function's parts
        self.followed: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self.functions: dict[CodeType, list[Place]] = {}  # the function objects that were found for that code
        self.scopes: dict[int, Place] = {}  # by the id of their globals
        self._user_names: set[str] = set()
        self._opened: dict[tuple[int, int], Namespace] = {}
        self._scope_names: dict[int, set[str]] = {}
        self._descends, self._also_follows = descends, also_follows
        self._pending: deque[Place] = deque()
        for function in functions:
            self._follow(function.code, function.scope)
        self._whole = {id(self._reach(module, module, ()).value) for module in modules}
        self._finish()

    def _finish(self) -> None:
        """Opening a function adds names, which may lead on from namespaces that were read before."""
        done: dict[int, int] = {}  # by namespace, how many names it was read with
        while self._pending or any(done.get(id(x)) != len(x.names) for x in self.namespaces):
            while self._pending:
                self._open(self._pending.popleft())
            for namespace in list(self.namespaces):
                if done.get(id(namespace)) != len(namespace.names):
                    done[id(namespace)] = len(namespace.names)
                    self._read(namespace)

    def _reach(self, value: Any, root: Any, path: Path) -> Place:
        if (place := self.places.get(id(value))) is None:
            place = self.places[id(value)] = Place(value, root, path)
            self._pending.append(place)
        return place

    def _link(self, owner: Place, value: Any, *steps: Step, name: str | None = None) -> None:
        if not isinstance(value, SCALARS):
            is_importable = isinstance(value, type) and "<locals>" not in value.__qualname__
            root, path = (value, ()) if is_importable else (owner.root, (*owner.path, *steps))
            owner.leads_to.append((name, self._reach(value, root, path)))

    def _add_namespace(self, place: Place, table: dict[str, Any], names: set[str], **options: bool) -> None:
        if (key := (id(table), id(names))) not in self._opened:
            self._opened[key] = Namespace(place, table, names, **options)
            self.namespaces.append(self._opened[key])

    def _read(self, namespace: Namespace) -> None:
        place, table, names = namespace[:3]
        for name in namespace.read():
            value = table.get(name)
            self._link(place, value, name, name=name)
            if isinstance(value, ModuleType):
                self._open_python_module(self.places[id(value)], names)

    def _open_python_module(self, place: Place, names: set[str]) -> None:
        """The large modules of libraries are read only with the names of the code that led there."""
        name = place.value.__name__
        if origin_of(name) is Origin.USER:
            names = self.names
        elif names is self.names:
            names = self._user_names
        elif names is not self._user_names and name.partition(".")[0] in sys.stdlib_module_names:
            return
        self._add_namespace(place, vars(place.value), names, skips_tables=is_plumbing(name))

    def _follow(self, code: CodeType, scope: dict[str, Any]) -> None:
        if code in self.followed:
            return
        self.followed[code], home = scope, scope.get("__name__", "")
        if id(scope) not in self.scopes:
            is_imported = getattr(sys.modules.get(home), "__dict__", None) is scope
            self.scopes[id(scope)] = Place(sys.modules[home] if is_imported else Scope(scope), home, ())
        place, origin = self.scopes[id(scope)], origin_of(home)
        own = self._user_names if origin is Origin.USER else self._scope_names.setdefault(id(scope), set())
        own.update(names_in(code) if origin is Origin.USER else code.co_names)
        self.names |= names_in(code)
        self._add_namespace(place, scope, own, skips_tables=is_plumbing(home))
        if origin is Origin.USER:
            for name, module in _imports(code, scope):
                place.leads_to.append((name, self._reach(module, module.__name__, ())))
            for constant in code.co_consts:
                if isinstance(constant, CodeType):
                    self._follow(constant, scope)

    def _open(self, place: Place) -> None:
        value = place.value
        if isinstance(value, ModuleType):
            if origin_of(value.__name__) is Origin.USER or self._user_names:
                self._open_python_module(place, self.names)
        elif isinstance(value, type):
            self._open_class(place)
        elif isinstance(value, FunctionType):
            self._open_function(place)
        elif isinstance(value, Field):  # a dataclass has built what it says into its methods
            return
        elif parts := _parts_of(value):
            for name in parts:
                self._link(place, getattr(value, name), name)
        else:
            if isinstance(value, CONTAINERS) and len(value) <= LONGEST:
                for key, item in list(dict.items(value) if isinstance(value, dict) else enumerate(value)):
                    self._link(place, item, Item(key))
            self._open_instance(place)

    def _open_class(self, place: Place) -> None:
        for index, base in enumerate(place.value.__bases__):
            self._link(place, base, "__bases__", Item(index))
        self._link(place, type(place.value), "__class__")
        if not place.value.__flags__ & IMMUTABLE_TYPE:
            (table,) = gc.get_referents(vars(place.value))  # the dictionary behind the read-only view
            self._add_namespace(
                place, table, self.names, skips_tables=origin_of(home_of(place.value)) is Origin.FRAMEWORK
            )

    def _open_function(self, place: Place) -> None:
        function = place.value
        if "__wrapped__" in vars(function):
            self._link(place, function.__wrapped__, "__wrapped__")
        if function.__code__ not in self.followed and not self._also_follows(function):
            return
        self._follow(function.__code__, function.__globals__)
        self.functions.setdefault(function.__code__, []).append(place)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if (part := getattr(function, name)) is not None:
                self.attributes.append((place, name))
                self._link(place, None if isinstance(part, CodeType) else part, name)
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            holder = Place(cell, place.root, (*place.path, "__closure__", Item(index)))
            place.leads_to.append((name, holder))
            self._add_attribute(holder, "cell_contents", None)
        if origin_of(home_of(function)) is Origin.USER:
            self._add_namespace(place, vars(function), self._user_names)

    def _add_attribute(self, place: Place, attribute: str, name: str | None) -> None:
        try:
            value = getattr(place.value, attribute)
        except (AttributeError, ValueError):  # an empty slot or cell, which code cannot have read
            return
        self.attributes.append((place, attribute))
        self._link(place, value, attribute, name=name)

    def _open_instance(self, place: Place) -> None:
        value, cls = place.value, type(place.value)
        if isinstance(value, nn.Module):
            self._open_module(place)
        elif isinstance(value, Tensor):
            if cls not in PLAIN_TENSORS:
                self._link(place, cls, "__class__")
            if vars(value) and (cls is not nn.Parameter or self._user_names):
                self._add_namespace(place, vars(value), self.names, is_instance=cls not in PLAIN_TENSORS)
        elif not (has_hidden_state(cls) or cls in CONTAINERS or home_of(cls).startswith("fastpatch.")):
            self._link(place, cls, "__class__")
            if not cls.__flags__ & IMMUTABLE_TYPE:
                self.attributes.append((place, "__class__"))
            if isinstance(getattr(value, "__dict__", None), dict):
                # An operator of torch's fills in attributes when they are first asked for, as by our own tracer.
                self._add_namespace(place, vars(value), self.names, is_instance=not isinstance(value, OpOverload))
            for name, member in (pair for base in cls.__mro__ for pair in vars(base).items()):
                if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                    self._add_attribute(place, name, name)

    def _open_module(self, place: Place) -> None:
        module = place.value
        self._link(place, type(module), "__class__")
        self._add_namespace(place, vars(module), self.names, is_instance=True)
        if not (self._descends or id(module) in self._whole):
            for table in module._parameters, module._buffers, module._modules:
                self._add_namespace(place, table, self.names)
            return
        self.modules.append(module)
        if not self._descends:
            return
        for name, child in module._modules.items():
            self._link(place, child, name)
        for table in module._parameters, module._buffers:
            for name, tensor in table.items():
                if tensor is not None and (self._user_names or type(tensor) not in PLAIN_TENSORS):
                    self._link(place, tensor, name)
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._link(place, hook, "_forward_hooks")


def _parts_of(value: Any) -> tuple[str, ...]:
    """For an object that only passes a call on, the attributes that hold what it calls."""
    if isinstance(value, MethodType):
        return "__func__", "__self__"
    if isinstance(value, BuiltinFunctionType):
        return () if isinstance(value.__self__, ModuleType) else ("__self__",)
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    if isinstance(value, property):
        return ("fget",)
    if isinstance(value, functools.cached_property):
        return ("func",)
    return ("__wrapped__",) if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper) else ()


def _imports(code: CodeType, scope: Mapping[str, Any]) -> list[tuple[str, ModuleType]]:
    """The Python modules that the imports inside a function may give, each with the name in its statement."""
    package = (scope.get("__package__") or "").split(".")
    names = [name for line in lines_of(code).values() for name in line.imports]
    candidates = [(name, name.partition(".")[0]) for name in names] + [
        (name, ".".join(filter(None, [*package[:depth], name]))) for name in names for depth in range(len(package) + 1)
    ]
    return [(name, sys.modules[full]) for name, full in candidates if isinstance(sys.modules.get(full), ModuleType)]

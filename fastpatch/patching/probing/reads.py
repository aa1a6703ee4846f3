"""Turns what a probe's code could read into a patch's guards."""

import copy
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.guards import vouch
from fastpatch.guards.origins import Origin, home_of, is_plumbing, origin_of
from fastpatch.guards.patches import Child, Guards, Member, Setting
from fastpatch.guards.snapshots import ABSENT, can_change_in_place, is_plain_data
from fastpatch.guards.trace import Function, strings_in
from fastpatch.guards.walk import Namespace, Path, Place, Walk
from fastpatch.patching.probing.verdict import Unrecognised, own_state, tensor_names
from fastpatch.patching.swap import SWITCHES, Patched, stock_class


def guards_for(
    module: nn.Module,
    trace: Iterable[Function] = (),
    *,
    stepped_over: Iterable[str] = (),
    forward_globals: Collection[str] = (),
    followed: Collection[str] = (),
) -> Guards:
    """Guards for a patch of `module`. Every patch depends on its class's forward.

    `trace` is of the code that the patch replaces, which may be that of the descendants in `stepped_over`.
    `forward_globals` are globals of the module's forward whose work the patch takes on.
    `followed` are settings of descendants that the patch reads afresh, or that cannot change its result.
    """
    parts = {(): module} | {tuple(path.split(".")): module.get_submodule(path) for path in stepped_over}
    functions = list(trace)
    if functions or stepped_over:  # torch's own modules are not traced
        forwards = (stock_class(part).forward for part in parts.values())
        functions += [Function(x.__code__, x.__globals__) for x in forwards if home_of(x).startswith("torch.nn.")]
    if forward_globals:
        scope = inspect.unwrap(stock_class(module).forward).__globals__
        functions.append(Function(compile(", ".join(forward_globals), "", "eval"), scope))
    walk = Walk(parts.values(), functions)
    if reason := vouch.obstacle(walk, functions):
        raise Unrecognised(reason)

    reads = _Reads(walk, {id(part): path for path, part in parts.items()})
    names = frozenset(name for name in walk.names if not name.startswith("__")) - {"forward", "training"}
    return Guards(
        members={(id(member.owner), member.path[-1]): member for member in reads.members()}.values(),
        children=[Child(x, type(part).__qualname__) for x, part in parts.items() if x],
        settings=[setting for setting in reads.settings() if setting.path[-1] not in followed],
        names=names,
        tensors=frozenset(tensor_names(module)),
        unset=names - {*tensor_names(module), *vars(module), *module._modules, *followed, *SWITCHES},
    )


class _Reads:
    """Sorts what a walk found into what modules share, and what each has of its own."""

    def __init__(self, walk: Walk, paths: dict[int, Path]) -> None:
        self._walk, self._paths = walk, paths
        codes = [code for code in walk.followed if {"getattr", "hasattr"} & {*code.co_names}]
        self._optional = {name for code in codes for name in strings_in(code)}  # read even where they are absent

    def _names_in(self, namespace: Namespace) -> list[str]:
        owner, names = namespace.place.value, set(namespace.read())
        if isinstance(owner, type):
            if is_plumbing(owner.__module__) or issubclass(owner, Patched):
                is_stock_layer = owner is not nn.Module and not issubclass(owner, Patched)
                return ["forward"] if is_stock_layer and "forward" in names else []
            inherited = {name for name in namespace.names if name not in vars(nn.Module) and hasattr(owner, name)}
            names |= inherited | {"forward"} if issubclass(owner, nn.Module) else inherited
        elif id(owner) in self._paths:
            names &= own_state(owner).keys()
        elif isinstance(owner, nn.Module) and origin_of(home_of(owner)) is not Origin.USER:
            return []  # the kernels library wraps functions in modules, whose hooks the patches look at
        elif modeling.is_config(owner):  # names such as dtype are read from tensors, though a config has them too
            named = (name for name in namespace.names if not hasattr(Tensor, name))
            names = {name for name in named if is_plain_data(getattr(owner, name, Tensor))} - modeling.FREE_SETTINGS
        if id(owner) not in self._paths and (namespace.is_instance or origin_of(home_of(owner)) is Origin.USER):
            names |= self._optional - modeling.FREE_SETTINGS
        return sorted(name for name in names if not name.startswith("__"))

    def _attributes(self) -> Iterator[tuple[Place, str, Any]]:
        named = [(x.place, name) for x in self._walk.namespaces for name in self._names_in(x)]
        for place, name in (*named, *self._walk.attributes):
            value = getattr(place.value, name, ABSENT)
            if isinstance(value, Tensor) or (can_change_in_place(value) and _holds_a_tensor(value)):
                raise Unrecognised(f"it reads {name}, in which a change could not be seen")
            yield place, name, value

    def members(self) -> Iterator[Member]:
        for place, name, _ in self._attributes():
            if id(place.root) not in self._paths:
                yield Member(place.value, place.root, (*place.path, name))
            elif _is_code(place):
                yield Member(place.value, None, (*place.path, name))

    def settings(self) -> Iterator[Setting]:
        for place, name, value in self._attributes():
            if id(place.root) not in self._paths or _is_code(place):
                continue
            path = (*self._paths[id(place.root)], *place.path, name)
            yield from _settings_in(value, path)


def _settings_in(value: Any, path: Path) -> Iterator[Setting]:
    if is_plain_data(value):
        yield Setting(path, copy.deepcopy(value))
    elif inspect.isfunction(value) or (inspect.isbuiltin(value) and value.__module__):
        yield Setting(path, value)
    elif isinstance(value, functools.partial):
        for name in "func", "args", "keywords":
            yield from _settings_in(getattr(value, name), (*path, name))
    elif can_change_in_place(value):
        raise Unrecognised(f"it reads {path[-1]}, in which a change could not be seen")


def _is_code(place: Place) -> bool:
    """Whether this is a class, a function or a part of one, which the copies of a module share."""
    return isinstance(place.value, FunctionType | type) or "__closure__" in place.path


def _holds_a_tensor(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(isinstance(item, Tensor) or _holds_a_tensor(item) for item in items)

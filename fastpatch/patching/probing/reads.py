"""Turns what a probe's code could read into guards."""

import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.patching.guards import ABSENT, SCALARS, Child, Guards, Member, Path, Setting, is_plain_data, snapshot
from fastpatch.patching.probing.trace import Trace, is_library, names_in, strings_in
from fastpatch.patching.probing.verdict import Unrecognised, own_state, tensor_names
from fastpatch.patching.swap import is_setting, stock_class

_DEPTH = 3  # of attributes of attributes


def guards_for(
    module: nn.Module,
    trace: Trace | None = None,
    *,
    stepped_over: Iterable[str] = (),
    patched: Collection[str] = (),
    forward_globals: Collection[str] = (),
    followed: Collection[str] = (),
) -> Guards:
    """Guards for a patch of `module`. Every patch depends on its class's forward.

    `trace` is of the code that the patch replaces, which may be that of the descendants in `stepped_over`, and in
    `patched` if they have patches of their own that the caller checks.
    `forward_globals` are globals of the module's forward whose work the patch takes on.
    `followed` are settings of descendants that the patch reads afresh, or that cannot change its result.
    """
    parts = {(): module} | {tuple(path.split(".")): module.get_submodule(path) for path in (*stepped_over, *patched)}
    unwatched = {path for path in parts if path and ".".join(path) not in patched}
    reads = _Reads(trace, parts.values())
    members = [member for part in parts.values() for member in reads.class_members(stock_class(part))]
    for function in trace or ():
        members += reads.globals(function.scope, function.code.co_names)
    if forward_globals:
        members += reads.globals(inspect.unwrap(stock_class(module).forward).__globals__, forward_globals)
    return Guards(
        members={(id(member.owner), member.name): member for member in members}.values(),
        children=[Child(path, type(part).__qualname__) for path, part in parts.items() if path in unwatched],
        settings=[
            setting
            for path, part in parts.items()
            for setting in reads.settings(part, path, is_watched=path not in unwatched)
            if setting.path[-1] not in followed
        ],
        names=frozenset(reads.names),
        tensors=frozenset(tensor_names(module)),
    )


class _Scope:
    """Gives globals that belong to no imported module as attributes."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


class _Reads:
    """Takes every name that the code mentions to be read from every object that has it."""

    def __init__(self, trace: Trace | None, modules: Iterable[nn.Module]) -> None:
        codes = [function.code for function in trace or ()]
        if trace is not None:  # torch's own modules are not traced
            forwards = (stock_class(module).forward for module in modules)
            codes += [x.__code__ for x in forwards if inspect.isfunction(x) and x.__module__.startswith("torch.")]
        self.names = {name for code in codes for name in names_in(code) if not name.startswith("__")}
        self._optional = {
            name for code in codes if {"getattr", "hasattr"} & {*code.co_names} for name in strings_in(code)
        }

    def class_members(self, cls: type) -> Iterator[Member]:
        for name in sorted(self.names - {*dir(nn.Module)} | {"forward"}):
            definers = [base for base in cls.__mro__ if name in vars(base) and base is not nn.Module]
            for owner in (cls, *definers) if definers else ():
                yield Member(owner, name, snapshot(getattr(owner, name)), owner, (name,))

    def globals(self, scope: dict[str, Any], names: Iterable[str]) -> Iterator[Member]:
        root = scope.get("__name__", "")
        module = sys.modules.get(root)
        owner = module if getattr(module, "__dict__", None) is scope else _Scope(scope)
        for name in filter(scope.__contains__, names):
            for holder, path, value in self._reached(owner, (name,), scope[name]):
                yield Member(holder, path[-1], snapshot(value), root, path)

    def settings(self, module: nn.Module, prefix: Path, *, is_watched: bool) -> Iterator[Setting]:
        for name, held in own_state(module).items():
            # A patched module sees assignments to its settings, and to all else that its own guards name.
            is_seen = is_watched and isinstance(held, (tuple, *SCALARS)) and (not prefix or is_setting(name, held))
            if name in self.names and not (is_seen and is_plain_data(held)):
                for _, path, value in self._reached(module, (*prefix, name), held):
                    if is_plain_data(value):
                        yield Setting(path, snapshot(value))
                    elif isinstance(value, list | dict | set):
                        raise Unrecognised(f"it reads {path[-1]}, in which a change could not be seen")

    def _reached(self, owner: object, path: Path, value: Any, depth: int = 0) -> Iterator[tuple[object, Path, Any]]:
        """`value`, and all that the code could read from it, each with its owner and path."""
        if isinstance(value, Tensor):
            raise Unrecognised(f"it reads {path[-1]}, in which a change could not be seen")
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return
        yield owner, path, value
        if depth == _DEPTH or is_plain_data(value) or not _holds_settings(value):
            return
        for name in sorted(self.names - modeling.FREE_SETTINGS):
            inner = getattr(value, name, ABSENT)
            # Names such as dtype are read from tensors, though a config has them too.
            if name in self._optional or (
                inner is not ABSENT and not (modeling.is_config(value) and hasattr(Tensor, name))
            ):
                yield from self._reached(value, (*path, name), inner, depth + 1)


def _holds_settings(value: object) -> bool:
    """Whether an object's attributes are the model's own, as those of a config are."""
    if isinstance(value, ModuleType) or modeling.is_config(value):
        return True
    home = (value if isinstance(value, type) else type(value)).__module__
    return not (
        isinstance(value, nn.Module) or home.startswith(modeling.PLUMBING) or (callable(value) and is_library(home))
    )

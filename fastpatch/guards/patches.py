"""What a patch was judged on. It runs only while all of that still holds."""

import inspect
import pickle
import sys
from collections.abc import Iterable
from itertools import repeat
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from fastpatch.guards.snapshots import ABSENT, CONTAINERS, differs, is_plain_data, snapshot
from fastpatch.guards.walk import Item, Path, label_of

GUARDS = "_fastpatch_guards"  # the attribute of a patched module that holds them


class Member(NamedTuple):
    """An attribute that many modules may share: a method, a global, or a part of one of those."""

    owner: object
    root: type | str | None  # a class, or the name of a Python module; None if only an instance leads there
    path: Path  # from the root to the attribute


class Child(NamedTuple):
    """A descendant that the patch steps over."""

    path: tuple[str, ...]
    class_name: str  # which a swap keeps


class Setting(NamedTuple):
    """Plain data that the module reaches."""

    path: Path
    value: object


class Guards:
    """Immutable, and shared by the modules that are alike. It takes the members' values when it is made."""

    def __init__(
        self,
        members: Iterable[Member] = (),
        children: Iterable[Child] = (),
        settings: Iterable[Setting] = (),
        names: frozenset[str] = frozenset(),
        tensors: frozenset[str] = frozenset(),
        unset: frozenset[str] = frozenset(),
    ) -> None:
        self.members, self.children, self.settings = tuple(members), tuple(children), tuple(settings)
        self.names = names  # all that the replaced code mentions
        self.tensors = tensors  # the module's parameters and buffers that were not None
        self._unset = unset  # those of the names for which the module had nothing, or None for a tensor
        self._owners: list[Any] = [member.owner for member in self.members]
        self._attributes: list[Any] = [member.path[-1] for member in self.members]
        self._copies = list(map(snapshot, self._values()))

    def _values(self) -> list[Any]:
        return list(map(getattr, self._owners, self._attributes, repeat(ABSENT)))

    def broken(self, module: Any) -> str | None:
        """The name of something that has changed, or None. Every call of a patched module pays for this."""
        if is_compiling():  # torch.compile guards what this reads, but cannot trace the quicker way
            changed = self._changed_member()
        else:
            changed = self._copies != self._values() and self._changed_member() or self._newly_set(module)  # noqa: RUF021
        if changed:
            return changed
        for path, class_name in self.children:
            child = module
            for name in path:
                child = child._modules.get(name)
                if child is None:
                    return name
            if type(child).__qualname__ != class_name:
                return name
        for steps, value in self.settings:
            found = follow(module, steps)
            if found is not value and differs(found, value):
                return label_of(steps)
        return None

    def reads_beyond_modules(self, module: nn.Module) -> list[tuple[object, str]]:
        """Each owner and attribute that `broken` reads, other than the attributes of modules."""
        found = list(zip(self._owners, self._attributes, strict=True))
        for path, _ in self.settings:
            owners = (follow(module, path[:depth]) for depth in range(len(path)))
            steps = zip(owners, path, strict=True)
            found += [(x, name) for x, name in steps if not (isinstance(name, Item) or isinstance(x, nn.Module))]
        return found

    def _changed_member(self) -> str | None:
        for member, attribute, copy in zip(self.members, self._attributes, self._copies, strict=True):
            if not (attribute.startswith("__") and is_compiling()):
                found = getattr(member.owner, attribute, ABSENT)
                if found is not copy and copy != found:
                    return label_of(member.path)
        return None

    def _newly_set(self, module: Any) -> str | None:
        """Finds what was written to the module's dictionaries directly, which no assignment shows."""
        state, unset = module.__dict__, self._unset
        for table in (state, state["_parameters"], state["_buffers"]) if unset else ():
            if not unset.isdisjoint(table):
                for name in unset.intersection(table):
                    if table[name] is not None:
                        return name
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guards":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as bytes for `load`, so that other versions need none of these classes to open the model."""
        is_current = self._copies == (values := self._values())
        members = [(x.root, x.path, _fingerprint(value)) for x, value in zip(self.members, values, strict=True)]
        parts = members, self.children, self.settings, self.names, self.tensors, self._unset
        return bytes, (pickle.dumps(parts if is_current and all(x.root for x in self.members) else None),)

    @staticmethod
    def load(stored: bytes) -> "Guards | None":
        """None if this process may have other code than that which was verified."""
        if (parts := pickle.loads(stored)) is None:
            return None
        members = []
        for root, path, fingerprint in parts[0]:
            owner = follow(sys.modules.get(root) if isinstance(root, str) else root, path[:-1])
            if _fingerprint(getattr(owner, path[-1], ABSENT)) != fingerprint:
                return None
            members.append(Member(owner, root, path))
        return Guards(members, *parts[1:])


def follow(value: Any, path: Path) -> Any:
    for step in path:
        if isinstance(step, Item):
            try:
                value = value[step.key]
            except (LookupError, TypeError):
                return ABSENT
        elif isinstance(value, nn.Module) and step in value._modules:  # nn.Module.__getattr__ takes a microsecond
            value = value._modules[step]
        elif isinstance(value, type) and step in vars(value):  # a static method as it is stored, not unwrapped
            value = vars(value)[step]
        else:
            value = getattr(value, step, ABSENT)
    return value


def _fingerprint(value: Any) -> object:
    """Equal in two processes for the same data or the same code."""
    if is_plain_data(value):
        return value
    if isinstance(value, CONTAINERS):
        return list(map(_fingerprint, value.items() if isinstance(value, dict) else value))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_fingerprint(constant) for constant in value.co_consts]
    if inspect.isfunction(value):
        return _fingerprint(value.__code__), _fingerprint(getattr(value, "__wrapped__", None))
    # torch.ops is a module that has every attribute.
    named = value if not isinstance(value, ModuleType) and hasattr(value, "__qualname__") else type(value)
    return getattr(named, "__module__", None), named.__qualname__

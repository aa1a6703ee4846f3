"""What a verdict was judged on. A patch runs only while all of it still holds."""

import copy
import inspect
import pickle
import sys
from collections.abc import Iterable
from enum import Enum
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

Path = tuple[str, ...]
SCALARS = (bool, int, float, str, bytes, type(None), torch.dtype, Enum)


class Absent(Enum):
    """The value of an attribute that is not there."""

    ABSENT = 0


ABSENT = Absent.ABSENT


class Member(NamedTuple):
    """An attribute that many modules may share: a method, a global, or part of a global."""

    owner: object
    name: str
    value: object
    root: type | str  # a class, or the name of a Python module
    path: Path  # from the root to the value


class Child(NamedTuple):
    """A descendant that the patch steps over."""

    path: Path
    class_name: str  # which a swap keeps


class Setting(NamedTuple):
    """Plain data that the module reaches, and that can change without an assignment on the module itself."""

    path: Path
    value: object


class Guards:
    """Immutable, and shared by the modules that are alike."""

    __slots__ = ("children", "members", "names", "settings", "tensors")

    def __init__(
        self,
        members: Iterable[Member] = (),
        children: Iterable[Child] = (),
        settings: Iterable[Setting] = (),
        names: frozenset[str] = frozenset(),
        tensors: frozenset[str] = frozenset(),
    ) -> None:
        self.members, self.children, self.settings = tuple(members), tuple(children), tuple(settings)
        # These two cost a call nothing: assignments are checked against them.
        self.names = names  # all that the replaced code mentions
        self.tensors = tensors  # the module's parameters and buffers that were not None

    def broken(self, module: nn.Module) -> str | None:
        """The name of something that has changed, or None. Every call of a patched module pays for this."""
        for owner, name, value, _, _ in self.members:
            found = getattr(owner, name, ABSENT)
            if found is not value and differs(found, value):
                return name
        for path, class_name in self.children:
            child: Any = module
            for name in path:
                child = child._modules.get(name)
                if child is None:
                    return name
            if type(child).__qualname__ != class_name:
                return name
        for path, value in self.settings:
            found = follow(module, path)
            if found is not value and differs(found, value):
                return path[-1]
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guards":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as bytes for `load`, so that other versions need none of these classes to open the model."""
        members = [(member.root, member.path, _fingerprint(member.value)) for member in self.members]
        return bytes, (pickle.dumps((members, self.children, self.settings, self.names, self.tensors)),)

    @staticmethod
    def load(stored: bytes) -> "Guards | None":
        """None if this process has other code than that which was verified."""
        described, *rest = pickle.loads(stored)
        members = []
        for root, path, fingerprint in described:
            owner = follow(sys.modules.get(root) if isinstance(root, str) else root, path[:-1])
            value = getattr(owner, path[-1], ABSENT)
            if _fingerprint(value) != fingerprint:
                return None
            members.append(Member(owner, path[-1], snapshot(value), root, path))
        return Guards(members, *rest)


def differs(found: object, value: object) -> bool:
    return type(found) is not type(value) or found != value


def follow(value: Any, path: Path) -> Any:
    for name in path:
        # nn.Module.__getattr__ takes a microsecond to find a child.
        is_child = isinstance(value, nn.Module) and name in value._modules
        value = value._modules[name] if is_child else getattr(value, name, ABSENT)
    return value


def is_plain_data(value: object) -> bool:
    """Whether this is a scalar, or containers of nothing else."""
    if isinstance(value, dict):
        return all(map(is_plain_data, value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(is_plain_data, value))
    return isinstance(value, SCALARS)


def snapshot(value: Any) -> Any:
    """`value`, or a copy if it is data that could be changed in place."""
    return copy.deepcopy(value) if is_plain_data(value) else value


def _fingerprint(value: Any) -> object:
    """Equal in two processes for the same data or the same code."""
    if is_plain_data(value):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_fingerprint(constant) for constant in value.co_consts]
    if inspect.isfunction(value):
        return _fingerprint(value.__code__), _fingerprint(getattr(value, "__wrapped__", None))
    named = value if hasattr(value, "__qualname__") else type(value)
    return getattr(named, "__module__", None), named.__qualname__

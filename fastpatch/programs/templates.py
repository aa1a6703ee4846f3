"""Nested values with placeholders for their tensors, from which equal values with other tensors can be built."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

CONSTANTS = frozenset(
    {bool, int, float, str, bytes, type(None), torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class UnknownValue(Exception):
    """A value is neither a constant nor a container that a template can open."""


class Operand(NamedTuple):
    """A view of one of a program's buffers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in bytes, from the buffer's first element


class Container(NamedTuple):
    """A tuple, list, dictionary or dataclass that is built anew each time."""

    kind: Any
    members: dict[Any, Any]  # by index, key or field
    varying: tuple[Any, ...]  # the members that are placeholders, or hold some


def _members_of(value: Any) -> dict[Any, Any]:
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return dict(enumerate(value))
    if type(value) is dict:
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, dict | type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    raise UnknownValue(type(value).__name__)


def template_of(value: Any, placeholder_for: Callable[[Tensor], Any]) -> Any:
    """`placeholder_for` gives an Operand, or else the tensor itself, which then stays in the template."""
    if type(value) in CONSTANTS or isinstance(value, enum.Enum):
        return value
    if isinstance(value, Tensor):
        return placeholder_for(value)
    members = {name: template_of(member, placeholder_for) for name, member in _members_of(value).items()}
    varying = tuple(name for name, member in members.items() if type(member) in (Operand, Container))
    return Container(type(value), members, varying) if varying or not isinstance(value, tuple) else value


def build(template: Any, tensor_for: Callable[[Operand], Any]) -> Any:
    """The reverse of `template_of`."""
    if type(template) is not Container:
        return tensor_for(template) if type(template) is Operand else template
    kind, members = template.kind, template.members.copy()
    for name in template.varying:
        members[name] = build(members[name], tensor_for)
    if kind is dict:
        return members
    if kind is tuple or kind is list:
        return kind(members.values())
    if issubclass(kind, tuple):
        return kind._make(members.values())  # type: ignore[attr-defined]
    built = object.__new__(kind)
    vars(built).update(members)
    return built


def operands_in(template: Any) -> list[Operand]:
    if type(template) is not Container:
        return [template] if type(template) is Operand else []
    return [operand for name in template.varying for operand in operands_in(template.members[name])]


def tensors_within(value: Any) -> list[Tensor]:
    """All that a template of this value would give a placeholder."""
    found = []
    for member in _members_of(value).values():
        if isinstance(member, Tensor):
            found.append(member)
        elif not (type(member) in CONSTANTS or isinstance(member, enum.Enum)):
            found += tensors_within(member)
    return found

"""Takes a model's arguments or outputs apart, and builds new ones. Unlike torch's pytree, it opens caches."""

import enum
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.compat import caches, modeling
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.core.dispatch import PLAIN_TENSORS

_CONSTANTS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size})


class Flat(NamedTuple):
    structure: Hashable
    leaves: list[Any]  # constants, and each tensor once


class _Node(NamedTuple):
    kind: type
    children: tuple[Any, ...]  # nodes, and indices of leaves
    names: tuple[Any, ...] = ()  # of a dictionary's items, or an object's attributes
    items: tuple[str, ...] = ()  # the attributes that a model's output also has as items


def flatten(value: Any, held: Sequence[object] = ()) -> Flat:
    """The objects in `held` are not opened: `unflatten` is given others to put in their places."""
    leaves: list[Any] = []
    return Flat(_visit(value, leaves, {id(x): -1 - index for index, x in enumerate(held)}), leaves)


def _visit(x: Any, leaves: list[Any], indices: dict[int, int]) -> Any:
    def children(values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple([_visit(value, leaves, indices) for value in values])

    kind = type(x)
    if id(x) in indices:
        return indices[id(x)]
    if kind in PLAIN_TENSORS and x.layout is torch.strided and not x.is_nested:
        indices[id(x)] = len(leaves)
    elif kind in (tuple, list):
        return _Node(kind, children(x))
    elif kind is dict:
        return _Node(kind, children(x.values()), tuple(x))
    elif kind not in _CONSTANTS and not isinstance(x, type | enum.Enum):
        is_output = modeling.is_output(x) and all(vars(x).get(name) is item for name, item in x.items())
        if not (is_output or caches.is_known_part(x)):
            raise NotReplayable(f"it takes or returns a {kind.__name__}")
        return _Node(kind, children(vars(x).values()), tuple(vars(x)), tuple(x) if is_output else ())
    leaves.append(x)
    return len(leaves) - 1


def unflatten(structure: Any, leaves: Sequence[Any], held: Sequence[object] = ()) -> Any:
    if type(structure) is int:
        return leaves[structure] if structure >= 0 else held[-1 - structure]
    kind, children = structure.kind, [unflatten(child, leaves, held) for child in structure.children]
    if kind in (tuple, list):
        return kind(children)
    members = dict(zip(structure.names, children, strict=True))
    if kind is dict:
        return members
    made = kind.__new__(kind)
    vars(made).update(members)
    for name in structure.items:
        OrderedDict.__setitem__(made, name, members[name])
    return made


def cloned(leaves: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) else x for x in leaves]

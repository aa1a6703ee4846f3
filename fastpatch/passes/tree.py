"""Takes a model's arguments or outputs apart, and builds new ones. Beyond torch's pytree, it opens caches."""

import enum
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from fastpatch.compat import caches, modeling
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.core.dispatch import FLOAT_TYPES, PLAIN_TENSORS

_CONSTANTS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size})


class Flat(NamedTuple):
    structure: Hashable
    leaves: list[Any]  # constants, and each tensor once


class _Node(NamedTuple):
    kind: type
    children: tuple[Any, ...]  # nodes, and indices of leaves
    names: tuple[Any, ...] = ()  # of a dictionary's items, or an object's attributes
    items: tuple[str, ...] = ()  # the attributes that a model's output also has as items


class _Registered(NamedTuple):
    """An object that torch's pytree takes apart."""

    kind: type
    children: tuple[Any, ...]
    context: Any  # its key for the pytree's table, and what its function there has given; a list becomes a tuple
    is_context_a_list: bool


def flatten(value: Any, held: Sequence[object] = ()) -> Flat:
    """The objects in `held` are not opened: `unflatten` is given others to put in their places."""
    leaves: list[Any] = []
    return Flat(_visit(value, leaves, {id(x): -1 - index for index, x in enumerate(held)}), leaves)


def _visit(x: Any, leaves: list[Any], indices: dict[int, int]) -> Any:
    if (kind := type(x)) in _CONSTANTS or isinstance(x, type | enum.Enum | torch.SymInt | torch.SymFloat):
        leaves.append(x)
        return len(leaves) - 1
    if id(x) in indices:
        return indices[id(x)]
    if kind in PLAIN_TENSORS and x.layout is torch.strided and not x.is_nested:
        leaves.append(x)
        return indices.setdefault(id(x), len(leaves) - 1)
    names: tuple[Any, ...] = ()
    items: tuple[str, ...] = ()
    if kind in (tuple, list):
        values = x
    elif kind is dict:
        values, names = x.values(), tuple(x)
    elif caches.is_known_part(x):
        values, names = vars(x).values(), tuple(vars(x))
    elif modeling.is_output(x) and all(vars(x).get(name) is item for name, item in x.items()):
        values, names, items = vars(x).values(), tuple(vars(x)), tuple(x)
    else:
        return _visit_registered(x, leaves, indices)
    return _Node(kind, tuple([_visit(value, leaves, indices) for value in values]), names, items)


def _visit_registered(x: Any, leaves: list[Any], indices: dict[int, int]) -> _Registered:
    if (key := _pytree._get_node_type(x)) in _pytree.SUPPORTED_NODES:
        values, context = _pytree.SUPPORTED_NODES[key].flatten_fn(x)
        frozen = tuple(context) if type(context) is list else context
        # An attribute that the pytree leaves out would be lost.
        kept = {id(None), *map(id, values)}
        if _is_hashable(frozen) and kept.issuperset(map(id, getattr(x, "__dict__", {}).values())):
            children = tuple([_visit(value, leaves, indices) for value in values])
            return _Registered(type(x), children, (key, frozen), type(context) is list)
    raise NotReplayable(f"it takes or returns a {type(x).__name__}")


def _is_hashable(value: Any) -> bool:
    return all(map(_is_hashable, value)) if type(value) is tuple else isinstance(value, Hashable)


def unflatten(structure: Any, leaves: Sequence[Any], held: Sequence[object] = ()) -> Any:
    if type(structure) is int:
        return leaves[structure] if structure >= 0 else held[-1 - structure]
    kind, children = structure.kind, [unflatten(child, leaves, held) for child in structure.children]
    if kind in (tuple, list):
        return kind(children)
    if type(structure) is _Registered:
        key, context = structure.context
        context = list(context) if structure.is_context_a_list else context
        return _pytree.SUPPORTED_NODES[key].unflatten_fn(children, context)
    members = dict(zip(structure.names, children, strict=True))
    if kind is dict:
        return members
    made = kind.__new__(kind)
    vars(made).update(members)
    for name in structure.items:
        OrderedDict.__setitem__(made, name, members[name])
    return made


def places_outside_caches(structure: Any) -> set[int]:
    """The indices of the leaves that are reached without going through a cache."""
    if type(structure) is int:
        return {structure}
    if structure.kind.__module__ == caches.HOME:
        return set()
    return set().union(*map(places_outside_caches, structure.children))


def cloned(leaves: Sequence[Any]) -> list[Any]:
    """Each tensor gets memory of its own. Multiplying by one is exact, and copies many tensors in one launch."""
    copies, batches = list(leaves), defaultdict(list)
    for at, x in enumerate(leaves):
        if isinstance(x, Tensor) and x.is_cuda and x.dtype in FLOAT_TYPES:
            batches[x.dtype].append(at)
        elif isinstance(x, Tensor):
            copies[at] = x.clone()
    for places in batches.values():
        for at, x in zip(places, torch._foreach_mul([leaves[at] for at in places], 1), strict=True):
            copies[at] = x
    return copies

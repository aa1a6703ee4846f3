"""What one layer is now. Layers with equal outlines are of one kind, and share its programs."""

import functools
import operator
import weakref
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from fastpatch.compat import experts, formats, layer_index, modeling
from fastpatch.graphs.outline import Outline
from fastpatch.guards.origins import Origin, origin_of
from fastpatch.guards.snapshots import SameObject, can_change_in_place
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, is_plain_strided
from fastpatch.ops.core.operands import distinct
from fastpatch.patching.programs.call import ALIGNMENT
from fastpatch.patching.programs.kind import LayerKind
from fastpatch.patching.programs.packed_parts import PackedParts
from fastpatch.programs.templates import CONSTANTS

_tables_of = operator.itemgetter("_parameters", "_buffers", "_modules")
_hooks_of = operator.itemgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_kinds: "weakref.WeakValueDictionary[Hashable, LayerKind]" = weakref.WeakValueDictionary()


def _forget(state: "weakref.ref[LayerState]", _: object) -> None:
    """A module of the layer has gone, and its dictionaries must not keep its weights alive."""
    if found := state():
        found.forget()


def _copy_of(table: dict[Any, Any]) -> dict[Any, Any]:
    """It equals the table whenever that holds the same again. It keeps no weight, module or bound method alive."""
    return {key: SameObject(x) if isinstance(x, Tensor) or callable(x) else x for key, x in table.items()}


def _layouts_of(weights: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for x in weights]


class LayerState:
    """It keeps neither the layer nor a weight that has left it alive.

    Every call checks it, so that is a few passes in C: CPython counts the writes to each dictionary. One that has been
    written is compared with a copy, as trainers switch adapters and modes back and forth between the calls.
    """

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        outline, self.cache_index = Outline(device, is_opaque=_is_called_whole), layer_index.index_of(layer)
        outline.add_module(layer, ignores_index=self.cache_index is not None)
        weights, modules, leaves = distinct(outline.tensors), outline.modules, outline.opaque
        places = {id(x): at for at, x in enumerate(weights)}
        ties = [places[id(x)] for x in outline.tensors]
        has_users = any(origin_of(type(module).__module__) is Origin.USER for module in (*modules, *leaves))
        may_draw = any(module.training for module in layer.modules())
        kind = LayerKind(outline.named, is_training=layer.training, may_draw=may_draw, has_users_modules=has_users)
        self._packed = PackedParts(leaves)
        self.kind = _kinds.setdefault((device, *outline.facts, *ties, *self._packed.facts), kind)
        self.module_ids, self.obstacle = set(map(id, (*modules, *leaves))), _obstacle(outline, device, has_users)
        weights = [] if self.obstacle else weights
        on_freed = functools.partial(_forget, weakref.ref(self))
        self._modules = [weakref.ref(module, on_freed) for module in (*modules, *leaves)]
        self._weights, self._leaves = list(map(weakref.ref, weights)), self._modules[len(modules) :]
        # The layer's own attributes may lead back to it, so they are fetched for each check.
        self._tables: list[Any] = [*map(vars, modules[1:]), *(leaf._parameters for leaf in leaves)]
        self._tables += [table for module in modules for table in _tables_of(vars(module))]
        self._tables += [live for live, _ in outline.containers if isinstance(live, dict)]
        self._empty = [table for table in self._tables if not table]  # which is quicker to check than a version
        self._tables = [table for table in self._tables if table and isinstance(table, dict)]
        self._table_copies = [_own_attributes(layer), *map(_copy_of, self._tables)]
        self._versions = self._versions_now(layer)
        self._hooks = [hooks for module in (*modules[1:], *leaves) for hooks in _hooks_of(vars(module))]
        self._collections = [live for live, _ in outline.containers if not isinstance(live, dict)]
        self._copies = [live.copy() for live in self._collections]
        self._classes, self._layouts = self._classes_now(), _layouts_of(weights)
        self._watch(weights)

    def forget(self) -> None:
        self._tables, self._table_copies, self._empty, self._hooks, self._classes = [], [], [], [], []

    def _versions_now(self, layer: nn.Module) -> list[int]:
        return [dict_version(vars(layer)), *map(dict_version, self._tables)]

    def _classes_now(self) -> list[type]:
        return [type(module()) for module in self._modules]

    def _watch(self, weights: list[Tensor]) -> None:
        """torch's check is quick, but also fails if only the grad mode differs, or whether a weight is trained."""
        self._addresses = list(map(Tensor.data_ptr, weights))
        self._quick_check = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def held(self, layer: nn.Module) -> list[Any] | None:
        """What its programs get: its weights, its packed layers' tensors, and its opaque parts. None after a change."""
        weights: list[Any] = [weight() for weight in self._weights]
        try:
            if self._classes_now() != self._classes or any(self._empty) or self._collections != self._copies:
                return None
            if (versions := self._versions_now(layer)) != self._versions:
                tables = zip(self._table_copies, (vars(layer), *self._tables), versions, self._versions, strict=True)
                if not all(copy == live for copy, live, new, old in tables if new != old):
                    return None
                self._versions = versions
            if list(map(Tensor.data_ptr, weights)) != self._addresses or not self._quick_check(*weights):
                if _layouts_of(weights) != self._layouts:
                    return None
                self._watch(weights)
        except (TypeError, ValueError, RuntimeError):  # something is gone, or is now an array
            return None
        if not self._leaves:
            return weights
        leaves = [leaf() for leaf in self._leaves]
        return None if (parts := self._packed.now(leaves)) is None else [*weights, *parts, *leaves]

    def is_watched(self) -> bool:
        """Whether a hook inside the layer wants to see this call. The layer's own hooks run around its programs."""
        if not any(self._hooks):
            return False
        hooks = (hook for table in self._hooks for hook in table.values())
        return not all(modeling.is_output_recorder(hook) and modeling.is_idle(hook) for hook in hooks)


class _Anything:
    """Stands for an attribute that no layer reads. TRL makes a new function for the checkpoints at every step."""

    def __eq__(self, _: object) -> bool:
        return True


def _own_attributes(layer: nn.Module) -> dict[str, Any]:
    """Like `_copy_of`, and it keeps no table of hooks alive either, as a hook may lead back to the layer."""
    copy = {name: x if type(x) in CONSTANTS else SameObject(x) for name, x in vars(layer).items()}
    return copy | dict.fromkeys(copy.keys() & {modeling.unread_attribute(layer)}, _Anything())


def _is_called_whole(module: nn.Module) -> bool:
    """Whether a trace does not look inside. One of experts that choose by the length would serve no other."""
    return bool(formats.name_of(module)) or _is_quantised_leaf(module) or experts.chooses_by_length(module)


def _is_quantised_leaf(module: nn.Module) -> bool:
    """Its weight is a library's own kind of tensor, which only its own forward can read."""
    odd = [x for x in module._parameters.values() if x is not None and type(x) not in PLAIN_TENSORS]
    return bool(odd) and not module._modules and not any(hasattr(x, "device_mesh") or x.is_meta for x in odd)


def _obstacle(outline: Outline, device: torch.device, has_users_modules: bool) -> str | None:
    """What rules out any program for the layer of this outline."""
    if has_users_modules and any(map(can_change_in_place, outline.named)):
        return "keeps an array, a queue or a tensor on the host, in which a change could not be seen"
    if reasons := [x for module in outline.modules if (x := getattr(type(module), "_fastpatch_never_skipped", None))]:
        return reasons[0]
    if not all(isinstance(module._parameters, dict) for module in (*outline.modules, *outline.opaque)):
        return "has weights that a library fetches for each call, as compressed-tensors does once it has unpacked them"
    own = (x for module in outline.modules for x in chain(module._parameters.values(), module._buffers.values()))
    if not all(x is None or (is_plain_strided(x) and x.device == device) for x in chain(own, outline.tensors)):
        return "has weights that are sharded, on another device, or quantised outside a linear layer"
    return None

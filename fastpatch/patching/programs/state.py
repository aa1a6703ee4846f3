"""What one layer is now. Layers with equal outlines are of one kind, and share its programs."""

import functools
import operator
import weakref
from collections import deque
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from fastpatch.compat import layer_index, modeling
from fastpatch.graphs.outline import Outline
from fastpatch.guards.origins import Origin, origin_of
from fastpatch.ops.core.dispatch import is_plain_strided
from fastpatch.ops.core.operands import distinct
from fastpatch.patching.programs.kind import LayerKind

# On a module that the options limit: the kinds of kernel that the operators of its own forward may get, if any.
LIMITED_KINDS = "_fastpatch_limited_kinds"

_tables_of = operator.itemgetter("_parameters", "_buffers", "_modules")
_hooks_of = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")
_KINDS_KEPT = 4  # so that a setting which returns to an earlier value finds its programs

_kinds: "weakref.WeakValueDictionary[Hashable, LayerKind]" = weakref.WeakValueDictionary()


def _forget(state: "weakref.ref[LayerState]", _: object) -> None:
    """A module of the layer has gone, and its dictionaries must not keep its weights alive."""
    if found := state():
        found.forget()


class LayerState:
    """It keeps neither the layer nor a weight that has left it alive.

    Every call checks it, so that is a few passes in C: CPython counts the writes to each dictionary.
    """

    def __init__(self, layer: nn.Module, device: torch.device, earlier: "LayerState | None") -> None:
        outline, self.cache_index = Outline(device), layer_index.index_of(layer)
        outline.add_module(layer, ignores_index=self.cache_index is not None)
        weights, inner = distinct(outline.tensors), outline.modules[1:]
        places = {id(x): at for at, x in enumerate(weights)}
        ties = [places[id(x)] for x in outline.tensors]
        kind = LayerKind(outline.named, {vars(x)[LIMITED_KINDS] for x in outline.modules if LIMITED_KINDS in vars(x)})
        self.kind = _kinds.setdefault((device, *outline.facts, *ties), kind)
        self.recent_kinds: deque[LayerKind] = earlier.recent_kinds if earlier else deque(maxlen=_KINDS_KEPT)
        self.recent_kinds.extend([self.kind] * (self.kind not in self.recent_kinds))
        self.module_ids, self.obstacle = set(map(id, outline.modules)), _obstacle(outline, device)
        weights = [] if self.obstacle else weights
        on_freed = functools.partial(_forget, weakref.ref(self))
        self._modules = [weakref.ref(module, on_freed) for module in outline.modules]
        self._weights = [weakref.ref(x) for x in weights]
        # The layer's own attributes may lead back to it, so they are fetched for each check.
        tables = [*map(vars, inner), *(table for module in outline.modules for table in _tables_of(vars(module)))]
        self._tables: list[Any] = [*tables, *(live for live, _ in outline.containers if isinstance(live, dict))]
        self._hooks = [hooks for module in inner for hooks in _hooks_of(vars(module))]
        self._collections = [live for live, _ in outline.containers if not isinstance(live, dict)]
        self._copies = [live.copy() for live in self._collections]
        self._facts = self._look(layer, weights)
        self._layouts = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def forget(self) -> None:
        self._tables, self._hooks, self._facts = [], [], []

    def _look(self, layer: nn.Module, weights: list[Any]) -> list[Any]:
        classes = [type(module()) for module in self._modules]
        return [dict_version(vars(layer)), *classes, *map(dict_version, self._tables), *map(Tensor.data_ptr, weights)]

    def weights(self, layer: nn.Module) -> list[Tensor] | None:
        """The inputs that the layer gives its programs. None if it has changed."""
        weights: list[Any] = [weight() for weight in self._weights]
        try:
            is_same = self._look(layer, weights) == self._facts and self._collections == self._copies
        except TypeError:  # one of them is gone
            return None
        return weights if is_same and self._layouts.check(*weights) else None

    def is_watched(self) -> bool:
        """Whether a hook inside the layer wants to see this call. The layer's own hooks run around its programs."""
        if not any(self._hooks):
            return False
        hooks = (hook for table in self._hooks for hook in table.values())
        return not all(modeling.is_output_recorder(hook) and modeling.is_idle(hook) for hook in hooks)


def _obstacle(outline: Outline, device: torch.device) -> str | None:
    """What rules out any program for the layer of this outline."""
    if any(origin_of(type(module).__module__) is Origin.USER for module in outline.modules):
        return "has a module of your own"
    if reasons := [x for module in outline.modules if (x := getattr(type(module), "_fastpatch_never_skipped", None))]:
        return reasons[0]
    own = (x for module in outline.modules for x in chain(module._parameters.values(), module._buffers.values()))
    if not all(x is None or (is_plain_strided(x) and x.device == device) for x in chain(own, outline.tensors)):
        return "has weights that are quantised, sharded or on another device"
    return None

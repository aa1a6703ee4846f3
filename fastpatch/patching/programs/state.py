"""What one layer is now. Layers with equal outlines are of one kind, and share its programs."""

import operator
import weakref
from collections import deque
from collections.abc import Hashable, Iterable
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

_tables_of = operator.itemgetter("_parameters", "_buffers", "_modules")
_hooks_of = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")
_KINDS_KEPT = 4  # so that a setting which returns to an earlier value finds its programs

_kinds: "weakref.WeakValueDictionary[Hashable, LayerKind]" = weakref.WeakValueDictionary()


class LayerState:
    """It keeps neither the layer nor its weights alive. Every call checks it, so that is a few passes in C."""

    def __init__(self, layer: nn.Module, device: torch.device, earlier: "LayerState | None") -> None:
        outline, self.cache_index = Outline(device), layer_index.index_of(layer)
        outline.add_module(layer, ignores_index=self.cache_index is not None)
        weights = distinct(outline.tensors)
        ties = [next(at for at, x in enumerate(weights) if x is tensor) for tensor in outline.tensors]
        self.kind = _kinds.setdefault((device, *outline.facts, *ties), LayerKind(outline.named))
        own = chain(layer.parameters(), layer.buffers())
        are_plain = all(is_plain_strided(x) and x.device == device for x in chain(own, weights))
        self.obstacle = None if are_plain else "has weights that are quantised, sharded or on another device"
        if any(origin_of(type(module).__module__) is Origin.USER for module in outline.modules):
            self.obstacle = "has a module of your own"
        self.recent_kinds: deque[LayerKind] = earlier.recent_kinds if earlier else deque(maxlen=_KINDS_KEPT)
        self.recent_kinds.extend([self.kind] * (self.kind not in self.recent_kinds))
        self.module_ids = set(map(id, outline.modules))
        self._modules = [weakref.ref(module) for module in outline.modules]
        weights = weights if are_plain else []
        self._weights = [weakref.ref(x) for x in weights]
        self._dictionaries = [live for live, _ in outline.containers if isinstance(live, dict)]
        self._collections = [live for live, _ in outline.containers if not isinstance(live, dict)]
        self._copies = [live.copy() for live in self._collections]
        self._facts = self._look(outline.modules, weights)
        self._layouts = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _look(self, modules: list[Any], weights: list[Any]) -> list[Any]:
        attributes = list(map(vars, modules))
        tables: Iterable[Any] = chain(attributes, self._dictionaries, *map(_tables_of, attributes))
        return [*map(type, modules), *map(dict_version, tables), *map(Tensor.data_ptr, weights)]

    def weights(self) -> list[Tensor] | None:
        """The inputs that the layer gives its programs. None if it has changed."""
        modules, weights = [module() for module in self._modules], [weight() for weight in self._weights]
        try:
            is_same = self._look(modules, weights) == self._facts and self._collections == self._copies
        except TypeError:  # one of them is gone
            return None
        return weights if is_same and self._layouts.check(*weights) else None  # type: ignore[return-value]

    def is_watched(self) -> bool:
        """Whether a hook inside the layer wants to see this call. The layer's own hooks run around its programs."""
        hooks = list(filter(None, chain(*[_hooks_of(vars(module())) for module in self._modules[1:]])))
        each = (hook for table in hooks for hook in table.values())
        return bool(hooks) and not all(modeling.is_output_recorder(hook) and modeling.is_idle(hook) for hook in each)

"""All that code can read from some values, other than the numbers in their tensors.

The same code makes the same launches on two sets of values with equal outlines, each on its own tensors.
"""

import enum
import functools
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.guards.patches import GUARDS
from fastpatch.guards.purity import has_hidden_state
from fastpatch.guards.snapshots import LARGEST_BY_VALUE
from fastpatch.guards.walk import TORCH_STATE
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.programs.templates import CONSTANTS

_ALIGNMENT = 16  # of an address, the most that any choice of kernel goes by
_MOST_FACTS = 2**16
# These come with a forward of ours, and no call reads them.
_COPIERS = ("__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__")
_TABLES = ("_parameters", "_buffers")

Change = tuple[int, Any, Any]  # the number of a dictionary, a key, and its new value


_has_hidden_state: Callable[[type], bool] = functools.cache(has_hidden_state)


def _only_replays(value: Any) -> bool:
    """Whether this is a forward of ours that stands for the class's."""
    return getattr(type(value), "only_replays", False) and value.inner is None


def _is_its_attributes(value: Any) -> bool:
    """Other objects count by identity. So does a config, which is large, and which the layers of a stack share."""
    is_shared = isinstance(value, type) or modeling.is_config(value)
    return not is_shared and hasattr(value, "__dict__") and not _has_hidden_state(type(value))


class Outline:
    """`facts` describes the values that were added. `tensors` lists theirs, in an order that the facts decide."""

    def __init__(self, device: torch.device | None, is_opaque: Callable[[nn.Module], bool] = lambda _: False) -> None:
        """Of a module that `is_opaque`, only the settings and the kinds of its weights count."""
        self.opaque: list[nn.Module] = []
        self._is_opaque = is_opaque
        self.facts: list[Any] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.containers: list[tuple[Any, Any]] = []  # that can change, each with a copy, but for a module's tables
        self.named: list[Any] = []  # the objects that the facts name by their ids
        self._device = device
        self._numbers: dict[int, int] = {}  # by id, of the objects that have been opened or set aside
        self._kept: list[Any] = []  # so that no id is used twice

    def set_aside(self, value: Any) -> None:
        """From now on, this object is not looked into."""
        self._numbers[id(value)] = len(self._kept)
        self._kept.append(value)

    def add_module(self, module: nn.Module, *, ignores_index: bool) -> None:
        """With its descendants, but without its hooks. The index is that of a layer in its stack."""
        if id(module) in self._numbers:
            self.facts.append(("again", self._numbers[id(module)]))
            return
        self.set_aside(module)
        if isinstance(module, torch.jit.ScriptModule):  # Its state is not in Python.
            self.named.append(module)
            self.facts.append(id(module))
            return
        if self._is_opaque(module):
            self.opaque.append(module)
            self.facts += type(module), *(item for item in vars(module).items() if type(item[1]) in CONSTANTS)
            self.facts += (x is not None and (type(x), x.dtype, x.device) for x in module._parameters.values())
            return
        self.modules.append(module)
        state, unread = vars(module), modeling.unread_attribute(module)
        self.facts += type(module), *module._modules
        for child in module._modules.values():
            self.facts.append(None) if child is None else self.add_module(child, ignores_index=ignores_index)
        for name, value in state.items():
            if name == GUARDS:  # they decide whether its patch runs
                self.facts.append(value.broken(module))
            elif name in _TABLES:
                self.facts.append(tuple(value))
                self._add_all(value.values())
            elif not (name in TORCH_STATE or name == unread or name in _COPIERS or _only_replays(value)):
                self.facts.append(name)
                self.add(0 if ignores_index and name == modeling.LAYER_INDEX and type(value) is int else value)

    def add(self, value: Any) -> None:
        kind, facts = type(value), self.facts
        facts.append(kind)
        if kind in CONSTANTS or isinstance(value, enum.Enum | int | frozenset):
            facts.append(value)
        elif kind in PLAIN_TENSORS:
            self._add_tensor(value)
        elif id(value) in self._numbers:
            facts.append(("again", self._numbers[id(value)]))
        elif len(facts) > _MOST_FACTS:
            facts.append(object())
        elif isinstance(value, nn.Module):
            self.add_module(value, ignores_index=False)
        elif isinstance(value, tuple):
            self._add_all(value)
        elif kind is MethodType:
            self._add_all((value.__func__, value.__self__))
        elif kind is functools.partial:
            self._add_all((value.func, value.args, value.keywords))
        elif isinstance(value, dict | list | set):
            self.set_aside(value)
            self._add_container(value)
            if hasattr(value, "__dict__"):  # as a subclass may have
                self._add_container(vars(value))
        elif isinstance(value, Tensor) or _is_its_attributes(value):
            self.set_aside(value)
            if isinstance(value, Tensor):
                self._add_subclass(value)
            self._add_container(vars(value))
        else:
            self.named.append(value)
            facts.append(id(value))

    def _add_all(self, values: Any) -> None:
        self.facts.append(len(values))
        for value in values:
            self.add(value)

    def _add_container(self, container: Any) -> None:
        if isinstance(container, dict):
            self.containers.append((container, dict(container)))
            self.facts.append(tuple(container))
            self._add_all(dict.values(container))
        else:
            self.containers.append((container, list(container)))
            self._add_all(container)

    def _add_subclass(self, x: Tensor) -> None:
        if hasattr(x, "__tensor_flatten__"):  # its attributes hold its values
            self.facts += x.shape, x.dtype
        else:
            self._add_tensor(x)

    def _add_tensor(self, x: Tensor) -> None:
        if x.layout is torch.strided and x.device == self._device:
            self.facts += x.shape, x.stride(), x.dtype, x.numel() > 1 and x.data_ptr() % _ALIGNMENT
            self.tensors.append(x)
        elif x.layout is torch.strided and x.is_cpu and x.numel() <= LARGEST_BY_VALUE:  # Python reads these unseen
            self.facts += x.dtype, repr(x.tolist())
        else:
            self.named.append(x)
            self.facts.append(id(x))

    def changes(self) -> list[Change] | None:
        """What has been assigned in its dictionaries and objects since. None if they have changed in another way."""
        found: list[Change] = []
        for number, (live, old) in enumerate(self.containers):
            if isinstance(live, dict) and old.keys() <= live.keys():
                found += [(number, key, x) for key, x in live.items() if key not in old or x is not old[key]]
            elif len(live) != len(old) or isinstance(live, dict) or not all(map(operator.is_, live, old)):
                return None
        return found

    def apply(self, changes: list[Change]) -> None:
        """Takes the changes of an equal outline."""
        for number, key, value in changes:
            self.containers[number][0][key] = value

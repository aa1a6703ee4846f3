"""Walks a module tree, and the objects that it holds or its code names, for all that a graph may have built in."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.graphs.code_guards import CodeGuards, is_trusted

_SCALARS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_TORCH_STATE = frozenset(vars(nn.Module())) - {"training"}
_DEEPEST, _LONGEST, _LARGEST_BY_VALUE = 6, 4096, 1024


def plain_parts(x: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of `x`, which may be quantised."""
    if hasattr(x, "__tensor_flatten__"):
        return [part for name in x.__tensor_flatten__()[0] for part in plain_parts(getattr(x, name))]
    return [x] if x.layout is torch.strided else []


def layout_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


class _Anything:
    """Stands in a copy of a dictionary for a value that does not matter."""

    def __eq__(self, other: object) -> bool:
        return True


class _SameTensor:
    """Stands in a copy of a container for a tensor that is neither a parameter nor a buffer.

    On the device, any tensor will do until a graph reads it: a prompt may leave one there that the steps never use.
    """

    def __init__(self, x: Tensor, device: torch.device) -> None:
        self._by_value = x.device != device and x.is_cpu and x.numel() <= _LARGEST_BY_VALUE
        self.is_read, self._facts, self.latest = x.device != device, self._describe(x), weakref.ref(x)

    def _describe(self, x: Tensor) -> Any:
        if self._by_value:
            return x.dtype, repr(x.tolist()) if x.numel() <= _LARGEST_BY_VALUE else None
        return [(part.data_ptr(), layout_of(part)) for part in plain_parts(x)]

    def pin(self, x: Tensor) -> None:
        self.is_read, self._facts = True, self._describe(x)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor):
            return False
        self.latest = weakref.ref(other)
        return not self.is_read or self._describe(other) == self._facts


class Inventory:
    """`on_freed` is given to the weak reference of each module."""

    def __init__(self, root: nn.Module, device: torch.device, on_freed: Callable[[object], None]) -> None:
        self._device, self._on_freed, self._seen, self.code = device, on_freed, set[int](), CodeGuards()
        self.modules: list[weakref.ref[nn.Module]] = []
        self.module_dicts: list[dict[str, Any]] = []  # each must equal its copy, as must the other containers
        self.module_copies: list[dict[str, Any]] = []
        self.containers: list[Any] = []
        self.copies: list[Any] = []
        self.empty: list[dict[Any, Any]] = []  # of hooks and tensors, which must stay so
        self.children: list[dict[str, Any]] = []
        self.tensor_tables: list[dict[str, Any]] = []  # of parameters and of buffers
        self.loose: list[_SameTensor] = []
        self._add(root, 0)
        while self.code.unvisited_data:
            self._add(self.code.unvisited_data.pop(), 1)
        self.code.close()
        self._seen.clear()

    def _add(self, value: Any, depth: int) -> None:
        if type(value) in _SCALARS or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, dict | list | set):
            self._add_container(value, depth)
        elif isinstance(value, tuple | frozenset):
            self._add_all(value, depth)
        elif isinstance(value, FunctionType):
            self.code.add_function(value)
        elif isinstance(value, MethodType):
            self.code.add_function(value.__func__, type(value.__self__))
            if not isinstance(value.__self__, nn.Module):
                self._add(value.__self__, depth)
        elif isinstance(value, functools.partial):
            self._add_all((value.func, *(x for x in value.args if not isinstance(x, nn.Module)), value.keywords), depth)
        elif _has_settings(value):
            self._add_object(value, depth)

    def _add_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            self._add(value, depth + 1)

    def _add_object(self, value: Any, depth: int) -> None:
        if callable(value):
            self.code.add_class(type(value))
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor" and hasattr(value, name):  # a slot
                    self.code.add_attribute(value, name)
        if hasattr(value, "__dict__"):
            self._add_container(vars(value), depth)

    def _add_container(self, container: Any, depth: int) -> None:
        if len(container) > _LONGEST:  # such as a vocabulary
            return
        if isinstance(container, dict):
            copy: Any = {name: self._stand_in(value) for name, value in dict.items(container)}
        else:
            copy = set(container) if isinstance(container, set) else list(map(self._stand_in, container))
        self.containers.append(container)
        self.copies.append(copy)
        self._add_all(dict.values(container) if isinstance(container, dict) else container, depth)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.loose.append(_SameTensor(value, self._device))
            return self.loose[-1]
        return value

    def _add_module(self, module: nn.Module) -> None:
        is_root, state = not self.modules, vars(module)
        self.modules.append(weakref.ref(module, self._on_freed))
        self.code.add_class(type(module))
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            if hooks:
                self._add_container(hooks, _DEEPEST)
            else:
                self.empty.append(hooks)
        for table in module._parameters, module._buffers:
            (self.tensor_tables if table else self.empty).append(table)
            self._add_all((vars(x) for x in table.values() if type(x) not in (Tensor, nn.Parameter, type(None))), 0)
        if module._modules:
            self.children.append(module._modules)
        for child in module._modules.values():
            self._add(child, 0)
        if is_root:
            self._add(state.get("forward"), 0)
        # Users and libraries hang all sorts of things on the root, which count only if some code names them.
        ignored = state.keys() - self.code.names - _TORCH_STATE - {"training", "forward"} if is_root else set()
        copy = {name: _Anything() if name in ignored else self._stand_in(value) for name, value in state.items()}
        has_tensors = any(isinstance(value, _SameTensor) for value in copy.values())  # whose data may be swapped
        (self.containers if has_tensors else self.module_dicts).append(state)
        (self.copies if has_tensors else self.module_copies).append(copy)
        self._add_all((value for name, value in state.items() if name not in _TORCH_STATE and name not in ignored), 0)


def _has_settings(value: Any) -> bool:
    """Whether an object's attributes may be settings. Those of loggers, locks and our own objects are not."""
    if isinstance(value, type | ModuleType | Tensor):
        return False
    package = type(value).__module__.partition(".")[0]
    is_plumbing = package in sys.stdlib_module_names and package not in ("argparse", "collections")
    return isinstance(value, SimpleNamespace) or not (is_plumbing or is_trusted(type(value).__module__))

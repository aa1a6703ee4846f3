"""What a graph has built in about a module tree: classes, code, settings and addresses, as flat lists.

Values of tensors on the device are not among them, as a replay reads those in place. A check is a few passes in C
over the lists. Weights are held weakly, so that guards never keep a model's memory.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from itertools import chain, starmap
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch.nn.modules import module as torch_module

from fastpatch.graphs.code_guards import CodeGuards, is_trusted
from fastpatch.graphs.operands import storage_of
from fastpatch.ops.core.dispatch import PLAIN_TENSORS

_SCALARS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_TORCH_STATE = frozenset(vars(nn.Module())) - {"training"}
_DEEPEST, _LONGEST, _LARGEST_BY_VALUE = 6, 4096, 1024


def _settings() -> tuple[Any, ...]:
    """torch's own that choose a kernel, or add to every module's call."""
    matmul, cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cuda, torch.backends.cudnn
    return (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        len(torch_module._global_forward_hooks) + len(torch_module._global_forward_pre_hooks),
    )


def _plain_parts(x: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of `x`, which may be quantised."""
    if hasattr(x, "__tensor_flatten__"):
        return [part for name in x.__tensor_flatten__()[0] for part in _plain_parts(getattr(x, name))]
    return [x] if x.layout is torch.strided else []


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


class _Slots:
    """Places in dictionaries, kept as two columns so that they are read in one pass."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []

    def add(self, table: dict[str, Any], name: str) -> None:
        self._tables.append(table)
        self._names.append(name)

    def values(self) -> list[Any]:
        return list(map(operator.getitem, self._tables, self._names))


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
        return [(part.data_ptr(), _layout(part)) for part in _plain_parts(x)]

    def pin(self, x: Tensor) -> None:
        self.is_read, self._facts = True, self._describe(x)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor):
            return False
        self.latest = weakref.ref(other)
        return not self.is_read or self._describe(other) == self._facts


class Guards:
    """Taken from `root` as it is now. `on_freed` is called, from any thread, if one of its modules or weights dies."""

    def __init__(self, root: nn.Module, device: torch.device, on_freed: Callable[[], object] = lambda: None) -> None:
        self._device, self._code, self._lost = device, CodeGuards(), (lost := list[object]())

        def note_loss(reference: object) -> None:  # not a method, or each weak reference would make a cycle
            lost.append(reference)
            on_freed()

        self._on_freed = note_loss
        self._module_dicts: list[dict[str, Any]] = []  # each must equal its copy, as must the other containers
        self._module_copies: list[dict[str, Any]] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[dict[Any, Any]] = []
        self._children: list[dict[str, Any]] = []
        self._tensor_tables: list[dict[str, Any]] = []
        self._loose: list[_SameTensor] = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._seen: set[int] = set()
        self._add(root, 0)
        while self._code.unvisited_data:
            self._add(self._code.unvisited_data.pop(), 1)
        self._code.close()
        del self._seen

        self._plain, self._others = _Slots(), _Slots()  # the others hold None, or a quantised weight
        for table in self._tensor_tables:
            for name, x in table.items():
                (self._plain if type(x) in PLAIN_TENSORS and x.layout is torch.strided else self._others).add(
                    table, name
                )
        self._has_subclasses = any(x is not None for x in self._others.values())
        self._child_slots = [table.values() for table in self._children]
        children = set(map(id, chain.from_iterable(self._child_slots)))
        self._roots = [module for module in self._modules if id(module()) not in children]
        parts, self._facts = self._look()
        self._storages = {storage_of(x): weakref.ref(x.untyped_storage(), self._on_freed) for x in parts}
        self.parameter_storages = frozenset(storage_of(x) for x in parts if isinstance(x, nn.Parameter))
        self._versioned = [(table,) for table in (*self._module_dicts, *self._children)]
        self._contents = self._slow_facts(parts)
        self._note_versions(parts)

    @property
    def storages(self) -> Collection[int]:
        """Of the parameters and buffers. A graph may borrow them, if it is only replayed under `pin`."""
        return self._storages.keys()

    def hold(self) -> bool:
        """Comparisons have the copies on the left, so that their stand-ins do the comparing."""
        try:
            tensors, facts = self._look()
            if self._facts != facts or self._copies != self._containers or any(self._empty) or not self._code.hold():
                return False
            if self._versions == list(starmap(dict_version, self._versioned)) and self._tensor_guards.check(*tensors):
                return True
            # Something was written, or the grad mode differs, but all may be as it was.
            if self._module_copies != self._module_dicts or self._contents != self._slow_facts(tensors):
                return False
            self._note_versions(tensors)
            return True
        except (TypeError, ValueError, RuntimeError, AttributeError, KeyError):  # something is gone, or is now an array
            return False

    def _note_versions(self, tensors: list[Tensor]) -> None:
        """Two checks in C, which torch.compile's guards use too, and which pass if nothing has been written."""
        self._versions = list(starmap(dict_version, self._versioned))
        self._tensor_guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _look(self) -> tuple[list[Tensor], list[Any]]:
        """The tensors that hold the weights now, and all that can change with no write to a module's dictionary."""
        tensors, others = self._plain.values(), self._others.values()
        if self._has_subclasses:
            tensors += [part for x in others if x is not None for part in _plain_parts(x)]
            others = list(map(id, others))
        classes = [*map(type, chain.from_iterable(self._child_slots)), *(type(module()) for module in self._roots)]
        with torch._C.DisableTorchFunction():
            addresses = list(map(Tensor.data_ptr, tensors))
        return tensors, [_settings(), classes, sum(map(len, self._tensor_tables)), others, addresses]

    def _slow_facts(self, tensors: list[Tensor]) -> list[Any]:
        return [list(map(id, chain.from_iterable(self._child_slots))), list(map(_layout, tensors))]

    def pin(self) -> list[UntypedStorage] | None:
        """The weights' memory, for a caller to keep while it replays. None if some is gone."""
        storages: list[Any] = [reference() for reference in self._storages.values()]
        return None if self._lost else storages

    def loose_tensors(self) -> list[Tensor | None]:
        """Those that are neither parameters nor buffers, as the last check found them."""
        return [guard.latest() for guard in self._loose]

    def has_loose_tensors(self, earlier: list[Tensor | None]) -> bool:
        """Whether the last check found the very tensors that an earlier one did."""
        return all(map(operator.is_, earlier, self.loose_tensors()))

    def loose_storages(self) -> set[int]:
        return {storage_of(part) for x in self.loose_tensors() if x is not None for part in _plain_parts(x)}

    def depend_on(self, storages: Collection[int]) -> None:
        """From now on, also guards the loose tensors that a new graph reads."""
        for guard in self._loose:
            x = guard.latest()
            if x is not None and any(storage_of(part) in storages for part in _plain_parts(x)):
                guard.pin(x)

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
            self._code.add_function(value)
        elif isinstance(value, MethodType):
            self._code.add_function(value.__func__, type(value.__self__))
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
            self._code.add_class(type(value))
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor" and hasattr(value, name):  # a slot
                    self._code.add_attribute(value, name)
        if hasattr(value, "__dict__"):
            self._add_container(vars(value), depth)

    def _add_container(self, container: Any, depth: int) -> None:
        if len(container) > _LONGEST:  # such as a vocabulary
            return
        if isinstance(container, dict):
            copy: Any = {name: self._stand_in(value) for name, value in dict.items(container)}
        else:
            copy = set(container) if isinstance(container, set) else list(map(self._stand_in, container))
        self._containers.append(container)
        self._copies.append(copy)
        self._add_all(dict.values(container) if isinstance(container, dict) else container, depth)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._loose.append(_SameTensor(value, self._device))
            return self._loose[-1]
        return value

    def _add_module(self, module: nn.Module) -> None:
        is_root, state = not self._modules, vars(module)
        self._modules.append(weakref.ref(module, self._on_freed))
        self._code.add_class(type(module))
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            if hooks:
                self._add_container(hooks, _DEEPEST)
            else:
                self._empty.append(hooks)
        for table in module._parameters, module._buffers:
            (self._tensor_tables if table else self._empty).append(table)
            self._add_all((vars(x) for x in table.values() if type(x) not in (Tensor, nn.Parameter, type(None))), 0)
        if module._modules:
            self._children.append(module._modules)
        for child in module._modules.values():
            self._add(child, 0)
        if is_root:
            self._add(state.get("forward"), 0)
        # Users and libraries hang all sorts of things on the root, which count only if some code names them.
        ignored = state.keys() - self._code.names - _TORCH_STATE - {"training", "forward"} if is_root else set()
        copy = {name: _Anything() if name in ignored else self._stand_in(value) for name, value in state.items()}
        has_tensors = any(isinstance(value, _SameTensor) for value in copy.values())  # whose data may be swapped
        (self._containers if has_tensors else self._module_dicts).append(state)
        (self._copies if has_tensors else self._module_copies).append(copy)
        self._add_all((value for name, value in state.items() if name not in _TORCH_STATE and name not in ignored), 0)


def _has_settings(value: Any) -> bool:
    """Whether an object's attributes may be settings. Those of loggers, locks and our own objects are not."""
    if isinstance(value, type | ModuleType | Tensor):
        return False
    package = type(value).__module__.partition(".")[0]
    is_plumbing = package in sys.stdlib_module_names and package not in ("argparse", "collections")
    return isinstance(value, SimpleNamespace) or not (is_plumbing or is_trusted(type(value).__module__))

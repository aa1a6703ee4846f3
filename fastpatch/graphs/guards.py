"""What a graph has built in about a module tree: classes, code, settings and addresses, as flat lists.

Values of tensors on the device are not among them, as a replay reads those in place. A check is a few passes in C
over the lists. Weights are held weakly, so that guards never keep a model's memory.
"""

import operator
import weakref
from collections.abc import Callable, Collection
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch.nn.modules import module as torch_module

from fastpatch.graphs.inventory import Inventory, layout_of, plain_parts
from fastpatch.graphs.operands import distinct, storage_of
from fastpatch.ops.core.dispatch import PLAIN_TENSORS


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


class Slots:
    """Places in dictionaries, kept as two columns so that they are read in one pass."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []

    def add(self, table: dict[str, Any], name: str) -> None:
        self._tables.append(table)
        self._names.append(name)

    def values(self) -> list[Any]:
        return list(map(operator.getitem, self._tables, self._names))


class Guards:
    """Taken from `root` as it is now. `on_freed` is called, from any thread, if one of its modules or weights dies."""

    def __init__(self, root: nn.Module, device: torch.device, on_freed: Callable[[], object] = lambda: None) -> None:
        self._lost = lost = list[object]()

        def note_loss(reference: object) -> None:  # not a method, or each weak reference would make a cycle
            lost.append(reference)
            on_freed()

        self._found = found = Inventory(root, device, note_loss)
        self._plain, self._others = Slots(), Slots()  # the others hold None, or a quantised weight
        for table in found.tensor_tables:
            for name, x in table.items():
                is_plain = type(x) in PLAIN_TENSORS and x.layout is torch.strided
                (self._plain if is_plain else self._others).add(table, name)
        self._has_subclasses = any(x is not None for x in self._others.values())
        self._child_slots = [table.values() for table in found.children]
        children = set(map(id, chain.from_iterable(self._child_slots)))
        self._roots = [module for module in found.modules if id(module()) not in children]
        parts, self._facts = self._look()
        self._storages = {storage_of(x): weakref.ref(x.untyped_storage(), note_loss) for x in parts}
        self.parameter_storages = frozenset(storage_of(x) for x in parts if isinstance(x, nn.Parameter))
        self._versioned = [(table,) for table in (*found.module_dicts, *found.children)]
        self._contents = self._slow_facts(parts)
        self._note_versions(parts)

    @property
    def storages(self) -> Collection[int]:
        """Of the parameters and buffers. A graph may borrow them, if it is only replayed under `pin`."""
        return self._storages.keys()

    def hold(self) -> bool:
        """Comparisons have the copies on the left, so that their stand-ins do the comparing."""
        found = self._found
        try:
            tensors, facts = self._look()
            if self._facts != facts or found.copies != found.containers or any(found.empty) or not found.code.hold():
                return False
            is_unwritten = self._versions == list(starmap(dict_version, self._versioned))
            if is_unwritten and self._tensor_guards.check(*(distinct(tensors) if self._has_ties else tensors)):
                return True
            # Something was written, or the grad mode differs, but all may be as it was.
            if found.module_copies != found.module_dicts or self._contents != self._slow_facts(tensors):
                return False
            self._note_versions(tensors)
            return True
        except (TypeError, ValueError, RuntimeError, AttributeError, KeyError):  # something is gone, or is now an array
            return False

    def _note_versions(self, tensors: list[Tensor]) -> None:
        """Two checks in C, which torch.compile's guards use too, and which pass if nothing has been written.

        The second fails on a tensor that comes twice, as a tied weight would.
        """
        self._versions = list(starmap(dict_version, self._versioned))
        each_once = distinct(tensors)
        self._has_ties = len(each_once) < len(tensors)
        self._tensor_guards = TensorGuards(*each_once, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _look(self) -> tuple[list[Tensor], list[Any]]:
        """The tensors that hold the weights now, and all that can change with no write to a module's dictionary."""
        tensors, others = self._plain.values(), self._others.values()
        if self._has_subclasses:
            tensors += [part for x in others if x is not None for part in plain_parts(x)]
            others = list(map(id, others))
        classes = [*map(type, chain.from_iterable(self._child_slots)), *(type(module()) for module in self._roots)]
        with torch._C.DisableTorchFunction():
            addresses = list(map(Tensor.data_ptr, tensors))
        return tensors, [_settings(), classes, sum(map(len, self._found.tensor_tables)), others, addresses]

    def _slow_facts(self, tensors: list[Tensor]) -> list[Any]:
        return [list(map(id, chain.from_iterable(self._child_slots))), list(map(layout_of, tensors))]

    def pin(self) -> list[UntypedStorage] | None:
        """The weights' memory, for a caller to keep while it replays. None if some is gone."""
        storages: list[Any] = [reference() for reference in self._storages.values()]
        return None if self._lost else storages

    def loose_tensors(self) -> list[Tensor | None]:
        """Those that are neither parameters nor buffers, as the last check found them."""
        return [guard.latest() for guard in self._found.loose]

    def has_loose_tensors(self, earlier: list[Tensor | None]) -> bool:
        """Whether the last check found the very tensors that an earlier one did."""
        return all(map(operator.is_, earlier, self.loose_tensors()))

    def loose_storages(self) -> set[int]:
        return {storage_of(part) for x in self.loose_tensors() if x is not None for part in plain_parts(x)}

    def depend_on(self, storages: Collection[int]) -> None:
        """From now on, also guards the loose tensors that a new graph reads."""
        for guard in self._found.loose:
            x = guard.latest()
            if x is not None and any(storage_of(part) in storages for part in plain_parts(x)):
                guard.pin(x)

"""What a graph has built in about a module tree: classes, code, settings and addresses.

Values of tensors on the device are not among them, as a replay reads those in place. Each call pays for a check, so it
is a few passes in C over flat lists: CPython counts the writes to a dictionary, and only one that was written is looked
into. Weights are held weakly, so that guards never keep a model's memory.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress, repeat, starmap
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from fastpatch.guards.origins import Origin, home_of, origin_of
from fastpatch.guards.patches import GUARDS
from fastpatch.guards.snapshots import ABSENT, LARGEST_BY_VALUE, SameView, can_change_in_place, snapshot
from fastpatch.guards.switches import torch_switches
from fastpatch.guards.walk import TORCH_STATE, Namespace, Walk
from fastpatch.ops.core.dispatch import is_plain_strided
from fastpatch.ops.core.operands import distinct, plain_parts, storage_of

_TABLES = ("_parameters", "_buffers", "_modules")
_FORWARD_HOOKS, _BACKWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks"), ("_backward_pre_hooks", "_backward_hooks")


def _layout_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


def _kinds_of(hooks: dict[int, Any]) -> set[Any]:
    """The hooks that let a model replay are harmless in any number, and each switch of checkpointing adds one."""
    return {getattr(hook, "__code__", None) or id(hook) for hook in hooks.values()}


class _LooseTensor:
    """The snapshot of a tensor that is neither a parameter nor a buffer.

    On the device, any tensor of its layout will do until a graph reads it: a prompt may leave one that no step uses.
    """

    def __init__(self, x: Tensor, device: torch.device) -> None:
        self._device, self._is_read, self.latest = device, False, weakref.ref(x)
        self._facts = self._describe(x)

    def _describe(self, x: Tensor) -> Any:
        if x.device == self._device:
            return x.shape, x.dtype, self._is_read and [(part.data_ptr(), part.stride()) for part in plain_parts(x)]
        if x.is_cpu and x.numel() <= LARGEST_BY_VALUE:
            return x.dtype, repr(x.tolist())
        return x.device, x.shape, id(x), not x.is_inference() and x._version

    def pin(self, x: Tensor) -> None:
        self._is_read = True
        self._facts = self._describe(x)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor):
            return False
        self.latest = weakref.ref(other)
        return self._describe(other) == self._facts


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


class _Table:
    """The snapshot of a namespace. With `is_whole` every name counts, and otherwise those that some code reads."""

    def __init__(self, namespace: Namespace, is_whole: bool, copy: Callable[[Any], Any]) -> None:
        self.live, self._keys = namespace.table, frozenset(namespace.table)
        self._readable = None if is_whole else namespace.names
        self.names = list(self._keys - TORCH_STATE) if is_whole else namespace.read()
        self.copies = [copy(self.live[name]) for name in self.names]

    def holds(self) -> bool:
        added = self.live.keys() - self._keys
        if added and (self._readable is None or not added.isdisjoint(self._readable)):
            return False
        return self.copies == list(map(self.live.get, self.names, repeat(ABSENT)))


class ModelGuards:
    """Taken from a walk that descends from one module. `on_freed` is called, in any thread, if a part of it dies.

    The caller may watch some of the walk's modules itself, and gives the ids of those to `leave_out`.
    """

    def __init__(
        self,
        walk: Walk,
        device: torch.device,
        on_freed: Callable[[], object] = lambda: None,
        leave_out: Collection[int] = (),
    ) -> None:
        self._lost = lost = list[object]()

        # It is not a method, or each weak reference would make a cycle. Its default outlives the globals at exit.
        def note_loss(reference: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
            lost.append(reference)
            if not is_exiting():
                on_freed()

        self.followed = frozenset(walk.followed)
        homes = {*map(home_of, walk.modules), *(scope.get("__name__") for scope in walk.followed.values())}
        self.reaches_user_code = Origin.USER in map(origin_of, homes)  # whether or not any of it has run
        self._loose: list[_LooseTensor] = []
        copy = functools.partial(snapshot, of_tensor=functools.partial(self._add_loose, device=device))
        self._watch_namespaces(walk, copy, leave_out)
        self._watch_modules([module for module in walk.modules if id(module) not in leave_out], note_loss)
        self._watch_attributes(walk, copy)
        parts, self._facts = self._look()
        self._storages = {storage_of(x): weakref.ref(x.untyped_storage(), note_loss) for x in parts}
        self.parameter_storages = frozenset(storage_of(x) for x in parts if isinstance(x, nn.Parameter))
        self._structure = self._structure_now(parts)
        self._refresh(self._versions_now(), parts)

    def _add_loose(self, x: Tensor, device: torch.device) -> _LooseTensor:
        self._loose.append(_LooseTensor(x, device))
        return self._loose[-1]

    def _watch_namespaces(self, walk: Walk, copy: Callable[[Any], Any], leave_out: Collection[int]) -> None:
        # Users and libraries hang all sorts of things on the root, which count only if some code names them.
        root = None if GUARDS in vars(walk.modules[0]) else walk.modules[0]
        namespaces = (x for x in walk.namespaces if id(x.place.value) not in leave_out)
        self._tables = [_Table(x, x.is_instance and x.place.value is not root, copy) for x in namespaces]
        self._mutable, self._mutable_copies = _Slots(), list[Any]()
        for table in self._tables:
            for name, copied in zip(table.names, table.copies, strict=True):
                if can_change_in_place(table.live[name]):
                    self._mutable.add(table.live, name)
                    self._mutable_copies.append(copied)

    def _watch_modules(self, modules: list[Any], note_loss: Callable[[object], None]) -> None:
        self._modules = [weakref.ref(module, note_loss) for module in modules]
        self._empty, self._backward_hooks, self._module_tables = _Slots(), _Slots(), _Slots()
        self._plain, self._others, self._weights = _Slots(), _Slots(), _Slots()  # others are None, or quantised
        self._filled_tables: list[dict[str, Any]] = []
        for state in (module.__dict__ for module in modules):
            for name in _BACKWARD_HOOKS:
                self._backward_hooks.add(state, name)
            for name in (*_FORWARD_HOOKS, *_TABLES):
                if not state[name]:
                    self._empty.add(state, name)
                elif name in _TABLES:
                    self._module_tables.add(state, name)
                    self._filled_tables.append(state[name])
                else:
                    self._mutable.add(state, name)
                    self._mutable_copies.append(SameView(state[name], _kinds_of))
            for table in state["_parameters"], state["_buffers"]:
                for name, x in table.items():
                    (self._plain if is_plain_strided(x) else self._others).add(table, name)
            for name in (name for name, x in state["_parameters"].items() if x is not None):
                self._weights.add(state["_parameters"], name)
        self._has_subclasses = any(x is not None for x in self._others.values())
        self._children = [module._modules for module in modules if module._modules]
        self._versioned = [(table,) for table in (*(x.live for x in self._tables), *self._children)]

    def _watch_attributes(self, walk: Walk, copy: Callable[[Any], Any]) -> None:
        """Those that no watched dictionary holds, and all that the patches read: the code they stand for never ran."""
        found = [(place.value, name) for place, name in walk.attributes if not isinstance(place.value, Tensor)]
        for module in walk.modules:
            found += vars(module)[GUARDS].reads_beyond_modules(module) if GUARDS in vars(module) else ()
        each_once = {(id(owner), name): (owner, name) for owner, name in found}.values()
        self._owners, self._attributes = [owner for owner, _ in each_once], [name for _, name in each_once]
        self._attribute_copies = list(map(copy, self._attributes_now()))

    def _attributes_now(self) -> list[Any]:
        return list(map(getattr, self._owners, self._attributes, repeat(ABSENT)))

    @property
    def storages(self) -> Collection[int]:
        """Of the parameters and buffers. A graph may borrow them, if it is only replayed under `pin`."""
        return self._storages.keys()

    def hold(self) -> bool:
        """Whether nothing has changed, or all is again as it was."""
        try:
            versions = self._versions_now()
            is_unwritten = versions == self._versions
            if not is_unwritten:
                changes = zip(self._tables, versions, self._versions, strict=False)
                if not all(table.holds() for table, new, old in changes if new != old):
                    return False
            tensors, facts = self._look()
            if self._facts != facts or self._attribute_copies != self._attributes_now():
                return False
            # The tensors' check also fails if only the grad mode differs, or whether they need a gradient.
            if not (is_unwritten and self._tensor_guards.check(*compress(tensors, self._is_checked))):
                if self._structure != self._structure_now(tensors):
                    return False
                self._refresh(versions, tensors)
            return self._mutable_copies == self._live_mutable and not any(self._live_empty)
        except (TypeError, ValueError, RuntimeError, AttributeError, KeyError):  # something is gone, or is now an array
            return False

    def _versions_now(self) -> list[int]:
        return list(starmap(dict_version, self._versioned))

    def _refresh(self, versions: list[int], tensors: list[Tensor]) -> None:
        """After a write that changed nothing. It may have put an equal container in the place of a watched one."""
        self._live_mutable, self._live_empty = self._mutable.values(), self._empty.values()
        self._live_backward_hooks = self._backward_hooks.values()
        # torch's check, which torch.compile uses too, fails on a tied weight.
        places = {id(x): at for at, x in enumerate(tensors)}
        self._is_checked = [places[id(x)] == at for at, x in enumerate(tensors)]
        each_once = compress(tensors, self._is_checked)
        self._tensor_guards = TensorGuards(*each_once, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._versions = versions

    def _look(self) -> tuple[list[Tensor], list[Any]]:
        """The tensors that hold the weights now, and all that can change with no write to a watched dictionary."""
        tensors, others = self._plain.values(), self._others.values()
        if self._has_subclasses:
            tensors += [part for x in others if x is not None for part in plain_parts(x)]
            others = list(map(id, others))
        classes = [type(module()) for module in self._modules]
        with torch._C.DisableTorchFunction():
            addresses = list(map(Tensor.data_ptr, tensors))
        return tensors, [torch_switches(), classes, sum(map(len, self._filled_tables)), others, addresses]

    def _structure_now(self, tensors: list[Tensor]) -> list[Any]:
        children = chain.from_iterable(map(dict.values, self._children))
        return [[*map(id, children)], [*map(id, self._module_tables.values())], [*map(_layout_of, tensors)]]

    @property
    def has_lost_a_part(self) -> bool:
        """Whether a module or a weight is gone, so that the guards will never hold again."""
        return bool(self._lost)

    def pin(self) -> list[UntypedStorage] | None:
        """The weights' memory, for a caller to keep while it replays. None if some is gone."""
        storages: list[Any] = [reference() for reference in self._storages.values()]
        return None if self._lost else storages

    def weights(self) -> list[Tensor]:
        """The parameters as they are now, tied ones once."""
        return distinct(self._weights.values())

    def tensors(self) -> list[Tensor]:
        """The plain parameters and buffers as they are now, always in the same order."""
        return self._plain.values()

    @property
    def has_backward_hooks(self) -> bool:
        return any(self._live_backward_hooks)

    def loose_tensors(self) -> list[Tensor | None]:
        """Those that are neither parameters nor buffers, as the last check found them."""
        return [guard.latest() for guard in self._loose]

    def has_loose_tensors(self, earlier: Iterable[Tensor | None]) -> bool:
        """Whether the last check found the very tensors that an earlier one did."""
        return all(map(operator.is_, earlier, self.loose_tensors()))

    def loose_storages(self) -> set[int]:
        return {storage_of(part) for x in self.loose_tensors() if x is not None for part in plain_parts(x)}

    def depend_on(self, storages: Collection[int]) -> None:
        """From now on, also guards the addresses of the loose tensors that a graph reads."""
        for guard in self._loose:
            x = guard.latest()
            if x is not None and any(storage_of(part) in storages for part in plain_parts(x)):
                guard.pin(x)

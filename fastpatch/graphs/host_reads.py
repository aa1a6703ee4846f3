"""Sees each read of a device value on the host, and each copy to the device, neither of which a capture allows.

An eager run notes them. In the capture a copy becomes a constant, and a read gets the noted answer and becomes a
condition that every replay checks. What neither covers is refused, with its cause.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.compat.choices import DRAWS
from fastpatch.graphs.failures import NotReplayable, calling_line, reason_for
from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.ops.core.operands import (
    argument,
    device_of,
    is_lookup,
    looked_up,
    storage_of,
    tensors_in,
    updates_statistics,
)
from fastpatch.programs.decode import tracer

aten = torch.ops.aten
_READS: dict[Any, Callable[..., Tensor]] = {
    aten._local_scalar_dense.default: lambda x: x,
    aten.equal.default: lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros((), dtype=torch.bool),
}
_INDEXINGS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPIES = (aten._to_copy.default, aten.copy_.default)
_TELLING_TAGS = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_DOWNLOADS = {Tensor.cpu, Tensor.tolist, Tensor.numpy, Tensor.__array__}
_UPLOADS = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_SUBSCRIPTS = {Tensor.__getitem__, Tensor.__setitem__}
_LARGEST_CONSTANT = 2**16
_LARGEST_NEW_LOOKUP = 2**24  # bytes that a capture may gather where the eager run did not


@dataclass
class Noted:
    """What the eager run saw."""

    answers: dict[tuple[str, int], Any] = field(default_factory=dict)  # by line, and by turn at that line
    constants: dict[Hashable, Tensor] = field(default_factory=dict)  # on the device, by value
    largest_lookup: int = _LARGEST_NEW_LOOKUP  # in bytes


def _refusal(what: str) -> NotReplayable:
    return NotReplayable(reason_for(what))


@functools.cache
def _needs_a_look(func: Any) -> bool:
    """Few operators do, and none of our ops."""
    return hasattr(func, "tags") and bool(
        _TELLING_TAGS.intersection(func.tags)
        or func in (*_READS, *_COPIES)
        or is_lookup(func)
        or "batch_norm" in func._schema.name
    )


class NoDraws(Interceptor):
    """Watches one run, and refuses what no trial could undo: above all, to draw random numbers.

    It lets draws from the default generator of the device `but_on` through, whose state the caller then looks after.
    """

    def __init__(self, but_on: torch.device | None = None) -> None:
        super().__init__()
        self._draws_on = but_on
        self.host_draws: list[Callable[[], Tensor]] = []
        self._undrawn: dict[int, Tensor] = {}  # by storage

    def watching_literals(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            self._undrawn
            and func is not aten.detach.default
            and self._undrawn.keys() & map(storage_of, tensors_in(args))
        ):
            raise _refusal(DRAWS)
        if not _needs_a_look(func):
            return func(*args, **kwargs)
        if updates_statistics(func, args, kwargs):
            raise _refusal("updates running statistics")
        if torch.Tag.nondeterministic_seeded in func.tags and argument(func, args, kwargs, "dropout_p", 1):
            return (
                self._relay(func, args, kwargs)
                if self._may_draw(func, args, kwargs)
                else self._draw(func, args, kwargs)
            )
        return self._relay(func, args, kwargs)

    def _may_draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func.overloadpacket.__name__.endswith("_backward"):  # attention's, which repeats its forward's mask
            return True
        is_ours = self._draws_on is not None and device_of(args, kwargs).type == self._draws_on.type
        is_layer_drop = func is aten.rand.default and not args[0]
        return is_ours and not is_layer_drop and argument(func, args, kwargs, "generator", None) is None

    def _relay(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Layer drop draws a number on the host even when it is off. A replay draws it too, to keep the stream."""
        if func is not aten.rand.default or args[0] or kwargs["device"].type != "cpu":
            raise _refusal(DRAWS)
        tracer.spoil()
        self.host_draws.append(lambda: func(*args, **kwargs))
        number = torch.empty((), **kwargs)
        return self._undrawn.setdefault(storage_of(number), number)


class HostReads(NoDraws):
    def __init__(self, device: torch.device, noted: Noted, *, is_capturing: bool, draws: bool = False) -> None:
        super().__init__(device if draws else None)
        self.device, self._noted, self._is_capturing = device, noted, is_capturing
        self.conditions: list[tuple[str, Tensor]] = []  # a reason, and whether the read would get the same answer
        self._turns: Counter[str] = Counter()

    def watching_literals(self) -> AbstractContextManager[Any]:
        return _Literals(self)

    def _relay(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            return self._move(*args, **kwargs)
        if func is aten.copy_.default and args[0].device != args[1].device:
            return args[0].copy_(self._move(args[1], device=args[0].device))
        if any(x.device == self.device for x in tensors_in(args[:1])):
            if func in _READS:
                return self._read(_READS[func](*args))
            if func.overloadpacket in _INDEXINGS:
                if (result := self._assign_by_mask(func, *args)) is not None:
                    return result
                args = (
                    args[0],
                    [x if x is None or x.device == self.device else self.constant(x) for x in args[1]],
                    *args[2:],
                )
                if func is aten.index.Tensor:
                    self._check_size(*args)
            elif _is_data_dependent(func, kwargs):
                raise _refusal(f"waits for the GPU ({func.overloadpacket.__name__})")
            if not self._is_capturing:
                _check_bounds(func, args)
        return func(*args, **kwargs)

    def _check_size(self, table: Tensor, indices: list[Tensor | None]) -> None:
        """Where experts would wait for the GPU, transformers has a capture copy an expert for each token instead."""
        if len(indices) == 1 and indices[0] is not None:
            nbytes = indices[0].numel() * table.shape[1:].numel() * table.element_size()
            if not self._is_capturing:
                self._noted.largest_lookup = max(self._noted.largest_lookup, nbytes)
            elif nbytes > self._noted.largest_lookup:
                raise _refusal("would copy weights for each token in a graph")

    def _read(self, value: Tensor) -> Any:
        tracer.spoil()
        tracer.end_stretch()  # The eager run must wait for the value, and the capture must fuse as that did.
        line = calling_line()
        turn = line, self._turns[line]
        self._turns[line] += 1
        if not self._is_capturing:
            self._noted.answers[turn] = value.item()
        elif turn in self._noted.answers:
            self.conditions.append(
                (reason_for("reads a changing value"), value.reshape(()) == self._noted.answers[turn])
            )
        else:
            raise _refusal("reads a GPU value on the host")
        return self._noted.answers[turn]

    def _move(self, x: Tensor, *, device: torch.device, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        if not x.is_cpu:
            raise _refusal("copies a GPU tensor to the host" if device.type == "cpu" else "uses a second device")
        return self.constant(x.to(dtype or x.dtype))

    def constant(self, x: Tensor) -> Tensor:
        """A host tensor on the device, without a copy in the graph."""
        if x.numel() > _LARGEST_CONSTANT:
            raise _refusal("copies a large tensor to the GPU")
        with torch._C._DisableTorchDispatch():
            key = x.dtype, x.shape, repr(x.tolist())
            if key not in self._noted.constants and not self._is_capturing:
                self._noted.constants[key] = x.to(self.device, copy=True)
        if key not in self._noted.constants:
            raise _refusal("copies changing values to the GPU")
        return self._noted.constants[key].clone()

    def _assign_by_mask(self, func: Any, x: Tensor, indices: list[Tensor | None], *others: Any) -> Tensor | None:
        """Indexing by a mask waits for the GPU to count it, which x[mask] = one_row need not. None without a mask."""
        if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
            return None
        mask = indices[-1]
        if func is aten.index_put_.default and mask is not None and all(index is None for index in indices[:-1]):
            value, trailing = others[0], x.dim() - len(indices) + 1 - mask.dim()
            if value.dim() <= trailing and not any(others[1:]):  # which would accumulate
                value = value if value.device == self.device else self.constant(value)
                return x.copy_(torch.where(mask.bool().view(*mask.shape, *[1] * trailing), value, x))
        raise _refusal("selects by a mask, which waits for the GPU")


def _check_bounds(func: Any, args: Any) -> None:
    """Static inputs may lead a lookup astray, and on a GPU that is an assert that no process survives."""
    for axis, index in looked_up(func, args):
        size = args[0].shape[axis] if args[0].dim() else 1
        lowest = -size if func.overloadpacket in _INDEXINGS else 0
        if index.numel():
            reason = reason_for("would look past the end of a table")
            tracer.when_written(functools.partial(_require_within, range(lowest, size), reason), index)


def _require_within(bounds: range, reason: str, index: Tensor) -> None:
    with torch._C._DisableTorchDispatch():  # these reads are ours, not the model's
        if not all(int(x) in bounds for x in index.aminmax()):
            raise NotReplayable(reason)


def _is_data_dependent(func: Any, kwargs: dict[str, Any]) -> bool:
    is_sized = kwargs.get("output_size") is not None
    return torch.Tag.data_dependent_output in func.tags or (
        torch.Tag.dynamic_output_shape in func.tags and not is_sized
    )


def _is_list_of_numbers(index: Any) -> bool:
    return isinstance(index, list | range) and len(index) > 0 and all(type(item) is int for item in index)


class _Literals(TorchFunctionMode):
    """Sees Python data become device tensors, and the reverse."""

    def __init__(self, reads: HostReads) -> None:
        super().__init__()
        self._device, self._constant = reads.device, reads.constant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DOWNLOADS and args[0].device == self._device:
            raise _refusal("copies a GPU tensor to the host")
        if func in _UPLOADS and not isinstance(args[-1], Tensor):
            default = args[0].device if func is Tensor.new_tensor else torch.get_default_device()
            if torch.device(default if kwargs.get("device") is None else kwargs["device"]).type == self._device.type:
                if any(x.device == self._device for x in tensors_in(args[-1:])):
                    raise _refusal("builds a tensor from GPU values on the host")
                return self._hoisted(lambda: func(*args, **kwargs | {"device": "cpu"}))
        elif func in _SUBSCRIPTS and args[0].device == self._device:
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            if any(map(_is_list_of_numbers, indices)):
                args = args[0], tuple(map(self._index, indices)), *args[2:]
        return func(*args, **kwargs)

    def _index(self, index: Any) -> Any:
        return self._hoisted(lambda: torch.tensor(index, device="cpu")) if _is_list_of_numbers(index) else index

    def _hoisted(self, make: Callable[[], Tensor]) -> Tensor:
        with torch._C._DisableTorchDispatch():
            on_host = make()
        return self._constant(on_host)

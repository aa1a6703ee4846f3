"""Traces the operators of a step without running them. Watching every operator is slow, but a graph pays once.

An operator is traced if the layout of its results is known. Any other runs at once, after the nodes that it depends on.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from fastpatch.ops.attention.cache_write import cache_write, cache_write_reference
from fastpatch.ops.core.dispatch import Interceptor, hand_over, is_plain_strided
from fastpatch.ops.core.operands import ALLOCATIONS, device_of, storage_of, tensors_in, view_in, written_by
from fastpatch.programs.decode import joins, pointwise_shapes, shapes
from fastpatch.programs.decode.attention import SdpaAsOneNode
from fastpatch.programs.decode.backlog import Backlog
from fastpatch.programs.decode.barriers import Barriers
from fastpatch.programs.decode.patterns.outputs import out_variant
from fastpatch.programs.decode.plan import Derivation, Kinds, Plan, Run
from fastpatch.programs.decode.trace import CASTS, fits_a_program, name_of

Result = TypeVar("Result")
aten = torch.ops.aten
_READ_NO_DATA = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.alias, aten.detach, aten.promote_types),
    aten.unbind,
}
_NEVER_REPEATED = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_running: "ContextVar[Tracer | None]" = ContextVar("fastpatch_tracer", default=None)


@functools.cache
def _out_of_place(func: Any) -> Any:
    """The operator that gives what this one leaves in its first argument, if torch has one."""
    if getattr(func, "namespace", None) != "aten" or not (name := name_of(func)).endswith("_"):
        return None
    return getattr(getattr(aten, name[:-1], None), func._overloadname, None)


def between_operators(function: Callable[[], Result]) -> Result:
    """Lets code inside a fused run work on its backlog. No watcher sees the operators of `function`."""
    with torch._C.DisableTorchFunction():
        return hand_over(between_operators, function)


class Tracer(Interceptor):
    """With `poisons`, a result holds NaN until it is written, which exposes a reader that is no operator."""

    def __init__(self, plan: Plan, *, poisons: bool = False) -> None:
        super().__init__()
        self.run = Run(plan, functools.partial(_fuse_apart, plan))
        self.backlog = Backlog(self.run)
        self.written: list[Tensor] = []  # the views of older memory that its operators have changed in place
        self.filled: list[Tensor] = []  # and the caches in which they have filled spare slots, which nobody undoes
        self.blank = weakref.WeakSet[UntypedStorage]()  # that the code has allocated, and no operator has written
        self._plan, self._poisons = plan, poisons
        self._barriers = Barriers(plan, self.backlog)

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if failure[0] is None:
            self._barriers.before_operator()
            self.backlog.launch_all()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._barriers.before_operator()
        if func is between_operators:
            result = args[0]()
        elif getattr(func, "overloadpacket", None) in _READ_NO_DATA:
            result = func(*args, **(kwargs or {}))
        else:
            with torch._C.DisableTorchFunction():  # One of our ops arrives with the modes for those still on.
                result = self._relay(func, args, kwargs or {})
        self._barriers.after_operator(func, args)
        return result

    def spoil(self) -> None:
        """Says that the layer which is being recorded, if any, has done something that its launches do not show."""
        if self.backlog.draft:
            self.backlog.draft.is_spoiled = True

    def _relay(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()))
        plain = list(filter(is_plain_strided, operands))
        changed = list(args[:2]) if func is cache_write else written_by(func, args, kwargs)
        changed = list(filter(is_plain_strided, changed))
        if self.blank:
            self.blank.difference_update(x.untyped_storage() for x in changed)
            if any(x.untyped_storage() in self.blank for x in plain):
                self.spoil()
        older = [x for x in changed if x.untyped_storage() not in self.run.made]
        (self.filled if func is cache_write else self.written).extend(older)
        if getattr(func, "overloadpacket", None) in ALLOCATIONS:
            return self._allocate(func, args, kwargs)
        if func is cache_write and not self.run.allows("attention"):
            func = cache_write_reference
        if len(plain) < len(operands):
            self.backlog.launch_all()
        elif self._can_trace(operands, changed, device_of(args, kwargs)):
            with torch._C._DisableTorchDispatch():
                if (result := self._trace(func, args, kwargs, changed)) is not None:
                    return result
        if self.backlog.nodes:
            self.backlog.launch_for(plain, changed)
        return self._run_at_once(func, args, kwargs, plain, changed)

    def _allocate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """The code may be about to launch a kernel that no operator shows."""
        is_beside = func is aten.new_empty.default and device_of(args, kwargs) == self._plan.device
        if is_beside and joins.is_expansion(self.backlog.maker_of(args[0]), self.run):
            x = func(*args, **kwargs)
            with torch._C._DisableTorchDispatch():
                self.backlog.add(joins.side_by_side, ([], x.shape, x.dtype, x.device), [x])
            return x
        if device_of(args, kwargs).type != "meta":
            self.backlog.end_stretch(leaves_norm=False)
        if is_plain_strided(x := func(*args, **kwargs)) and x.numel() and not x.is_meta:
            self.blank.add(x.untyped_storage())
            self.run.made.add(x.untyped_storage())
            if self.backlog.draft:
                self.backlog.draft.add_buffer(x)
        return x

    def _run_at_once(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor], changed: list[Tensor]) -> Any:
        result, given = func(*args, **kwargs), set(map(storage_of, operands))
        returned, is_operator = tensors_in([result]), isinstance(func, OpOverload)
        new = [x if is_plain_strided(x) and storage_of(x) not in given else None for x in returned]
        self.run.made.update(x.untyped_storage() for x in new if x is not None)
        self.run.note_changes(changed)
        if not all(map(is_plain_strided, returned)) or (is_operator and not _NEVER_REPEATED.isdisjoint(func.tags)):
            self.spoil()
        if not (is_operator and func.is_view and all(x is None for x in new)):
            self._plan.launched.append(name_of(func))
            if self.backlog.draft:
                self.backlog.draft.add(name_of(func), func, (args, kwargs), new, changed=changed)
        return result

    def _can_trace(self, operands: list[Tensor], changed: list[Tensor], device: torch.device) -> bool:
        """The host reads its own tensors without an operator. An inference tensor can only be changed in its mode."""
        if device not in (self._plan.device, torch.device(self._plan.device.type)) or self.run.kinds == frozenset():
            return False
        are_here = all(x.device == self._plan.device and x.numel() for x in operands)
        return are_here and not any(map(Tensor.is_inference, changed))

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any], changed: list[Tensor]) -> Any:
        """Gives the call's unwritten result, or None if it must run at once."""
        if changed and isinstance(func, OpOverload):
            return self._add_in_place(func, args, kwargs)
        if any(map(self.backlog.is_unwritten, changed)):
            return None
        if func is cache_write:
            self.backlog.add(func, args, [], changed=changed)
            return ()
        return self._add(func, args, kwargs, changed=changed)

    def _add_in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A value of the trace never changes, so a tensor that is yet to be written comes to name a new one."""
        call = _out_of_place(func), args, kwargs
        if func is aten.copy_.default and args[0].dtype is args[1].dtype:
            call = aten.clone.default, args[1:2], {"memory_format": torch.contiguous_format}
        if call[0] is None or not isinstance(target := args[0], Tensor):
            return None
        if self.backlog.is_unwritten(target):
            last, is_copy = self.backlog.nodes[-1], call[0] is aten.clone.default
            if is_copy and (joined := joins.with_part(last, self.backlog.traced(target), args[1])):
                self.backlog.add(joins.side_by_side, joined, [view_in(target.untyped_storage(), last.result)])
                return target
            return self._add(*call, target=target)
        result = pointwise_shapes.result_of(*call)
        if not result or (tuple(result[0]), result[1]) != (target.shape, target.dtype):
            return None
        self.backlog.add(func, args, [], kwargs=kwargs, changed=[target])
        return target

    def _add(
        self, func: Any, args: Any, kwargs: dict[str, Any], target: Tensor | None = None, changed: Sequence[Tensor] = ()
    ) -> Any:
        """A `target` is an unwritten tensor that the call replaces, which it can only do as a whole."""
        device, is_pointwise = self._plan.device, False
        if pointwise := pointwise_shapes.result_of(func, args, kwargs):
            result = torch.empty(tuple(pointwise[0]), dtype=pointwise[1], device=device)
            is_pointwise = fits_a_program(result) and self.run.allows("activation")
            func, args, kwargs = pointwise_shapes.simplified(func, args, kwargs, result)
            if not (is_pointwise or func in CASTS or out_variant(func)):  # Its result might have to be copied.
                return None
        elif (result := shapes.allocate_results(func, args, kwargs)) is None:
            return None
        results = tensors_in([result])
        if target is not None:
            is_whole = target.is_contiguous() and target.nbytes == target.untyped_storage().nbytes()
            if not is_whole or (target.shape, target.dtype) != (result.shape, result.dtype):
                return None
            result, results = target, [target]
        for x in results if self._poisons else ():
            x.fill_(math.nan if x.is_floating_point() else 0)
        self.backlog.add(func, args, results, kwargs=kwargs, changed=changed, is_pointwise=is_pointwise)
        return result


def _fuse_apart(plan: Plan, make: Derivation, source: Tensor) -> Tensor:
    with Tracer(plan.for_another_function()):
        return make(source)


@contextlib.contextmanager
def fused(plan: Plan, *, poisons: bool = False) -> Iterator[None]:
    """Fuses what runs inside."""
    tracer = Tracer(plan, poisons=poisons)
    plan.launched.clear()
    token = _running.set(tracer)
    try:
        with tracer, SdpaAsOneNode(tracer.run, tracer.backlog.is_unwritten):
            yield
    finally:
        _running.reset(token)


def is_running() -> bool:
    return _running.get() is not None


def running() -> Tracer:
    """That of the fused run which the caller is in."""
    tracer = _running.get()
    assert tracer
    return tracer


def launch_all() -> None:
    """Inside a fused run, has all that has been traced so far written."""
    if tracer := _running.get():
        between_operators(tracer.backlog.launch_all)


def end_stretch() -> None:
    """Inside a fused run, has no launch span this point."""
    if tracer := _running.get():
        between_operators(lambda: tracer.backlog.end_stretch(leaves_norm=False))


def spoil() -> None:
    """Inside a fused run, says that the running layer does more than its launches show, and so cannot be repeated."""
    if tracer := _running.get():
        tracer.spoil()


def when_written(check: Callable[[Tensor], None], x: Tensor) -> None:
    """Calls `check` on `x` before any later operator runs on it. It changes nothing about what is fused."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if (tracer := _running.get()) and tracer.backlog.nodes:
            tracer.backlog.add(check, [x], [], name="check")
        else:
            check(x)


@contextlib.contextmanager
def limited_to(kinds: Kinds) -> Iterator[None]:
    """Inside a fused run, applies only the patterns of these kinds for a while."""
    if (tracer := _running.get()) is None or kinds == tracer.run.kinds:
        yield
        return
    outer = tracer.run.kinds
    end_stretch()
    tracer.run.kinds = kinds
    yield
    end_stretch()
    tracer.run.kinds = outer

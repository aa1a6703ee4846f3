"""Puts operators off, so that several can share one launch.

An operator that can join the open launch returns its output unwritten. A launch writes the outputs of all its steps,
so it does not matter what else reads them later. Small pointwise operators are `pending` until something reads them.
Norms, activations and large adds are `held` until their first reader shows whether the two are one op. Any other
operator but a view sends the launch off first.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from fastpatch.graphs.fusion.lookahead import Launch, Lookahead, Reads
from fastpatch.graphs.fusion.pending import Pending
from fastpatch.graphs.fusion.steps import Step
from fastpatch.ops.attention.cache_write import cache_write, cache_write_reference
from fastpatch.ops.core.dispatch import Interceptor, hand_over, is_plain_strided
from fastpatch.ops.core.operands import ALLOCATIONS, byte_span, storage_of, tensors_in, written_by
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec
from fastpatch.programs import recorder
from fastpatch.programs.templates import template_of

Result = TypeVar("Result")
aten = torch.ops.aten
_READ_NO_DATA = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.alias, aten.detach, aten.promote_types),
    aten.unbind,
}
_KEYWORDS_OF_RULES = {"memory_format", "approximate"}
# Takes the Launches and the operator's arguments. Gives its result, or None if it must run by itself.
Rules = dict[Any, Callable[..., Any]]


def first_of(*rules: Callable[..., Any]) -> Callable[..., Any]:
    """A rule that gives the result of the first of these that applies."""

    def first(*args: Any, **kwargs: Any) -> Any:
        return next((result for rule in rules if (result := rule(*args, **kwargs)) is not None), None)

    return first


def columns(x: Tensor, matrix: Tensor) -> range | None:
    """The columns of `matrix` that `x` is a view of. Its rows are a batch, or the tokens of a batch of one."""
    if storage_of(x) != storage_of(matrix) or x.dtype is not matrix.dtype or not x.dim():
        return None
    if len(x) == 1 and len(matrix) > 1 and x.dim() > 2:
        x = x[0]
    start, width = x.storage_offset() - matrix.storage_offset(), math.prod(x.shape[1:])
    is_dense = len(x) == len(matrix) and x[0].is_contiguous() and (len(x) == 1 or x.stride(0) == matrix.stride(0))
    return range(start, start + width) if is_dense and 0 <= start < start + width <= matrix.shape[1] else None


def is_all_of(x: Tensor, matrix: Tensor) -> bool:
    return columns(x, matrix) == range(matrix.shape[1])


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) == storage_of(b) and _overlap(byte_span(a), byte_span(b))


def _carve(layers: list[Layer], views: Sequence[Tensor]) -> list[Layer] | None:
    """Layers that compute the same, of which the first have `views` as outputs. It cuts up merged projections."""
    found, rest = [], list(layers)
    for view in views:
        spans = ((layer, columns(view, layer.last)) for layer in rest)
        layer, span = next(((layer, span) for layer, span in spans if span), (None, None))
        if layer is None or span is None:
            return None
        rest.remove(layer)
        found.append(layer.part(span.start, span.stop))
        rest += [layer.part(*ends) for ends in ((0, span.start), (span.stop, len(layer.weight))) if ends[0] < ends[1]]
    return found + rest if len(found + rest) <= matvec.MOST_LAYERS else None


def _identity_of(x: Tensor) -> Hashable:
    """Equal for as long as the same memory holds the same values."""
    return object() if x.is_inference() else (x.data_ptr(), x.shape, x.stride(), x._version)


class Unfinished(NamedTuple):
    """What passes from one layer's launches to the next one's."""

    launch: Matvec | None  # that is open, as when a layer ends with a norm
    awaited: list[Tensor]  # that it will write
    derived: list[tuple[Tensor, Tensor]]


@dataclass
class Plan:
    """What the runs of one function share."""

    weights: Collection[int]  # the storages that it does not write, and so may be read early
    device: torch.device | None = None
    patterns: Rules = field(default_factory=dict)  # for the operators of other libraries
    reads: list[Reads] = field(default_factory=list)  # of each launch of linear layers, in the last run
    barriers: set[Hashable] = field(default_factory=set)  # operators after which all must be written
    kinds: frozenset[str] | None = None  # of patch, whose rules apply; None for all
    launched: list[Hashable] = field(default_factory=list)  # the kind of each launch in the last run
    has_unseen_kernels: bool = False  # which a capture has found, though no operator showed them

    def for_another_function(self) -> "Plan":
        """One that knows the same about the model, and whose runs leave this one alone."""
        return replace(self, reads=[], launched=[])


class Rulebook(NamedTuple):
    pairs: Rules
    patterns: Rules
    rules: Rules
    kinds: frozenset[str] | None  # of patch, from which they come; None for all

    def allows(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds


def between_operators(function: Callable[[], Result]) -> Result:
    """Lets code inside a fused run work on its launches. No mode but the recorder sees the operators of `function`."""
    with torch._C.DisableTorchFunction():
        return hand_over(between_operators, function)


class Launches(Interceptor):
    """Sees each operator of one run, and asks the rules whether it can join a launch."""

    def __init__(self, rulebook: Rulebook, plan: Plan, *, poisons: bool) -> None:
        super().__init__()
        self.open: Launch | None = None
        self.pending = Pending(plan.device, poisons=poisons)
        self.rulebook, self.plan, self._poisons = rulebook, plan, poisons
        self.written: list[Tensor] = []  # the views of older memory that its operators have changed in place
        self.filled: list[Tensor] = []  # and the caches in which they have filled spare slots, which nobody undoes
        self._derived: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each with the tensor that it was made from
        self._awaited = weakref.WeakSet[UntypedStorage]()  # what the open launch may write
        self._newest = weakref.WeakSet[UntypedStorage]()  # of this operator, whose rule may be about to open a launch
        self._made = weakref.WeakSet[UntypedStorage]()  # by this run's operators
        self._blank = weakref.WeakSet[UntypedStorage]()  # that the code has allocated, and no operator has written
        self._changed: dict[int, list[range]] = {}  # by storage, the bytes of both
        self._lookahead = Lookahead(plan.reads)

    @property
    def matvec(self) -> Matvec | None:
        """The open launch, if it is one of linear layers."""
        return self.open if isinstance(self.open, Matvec) else None

    def switch_to(self, rulebook: Rulebook) -> Rulebook:
        """Ends all open work, so that no launch spans both rulebooks. Returns the one that applied so far."""
        if rulebook is not self.rulebook:
            between_operators(self.write_all)
        earlier, self.rulebook = self.rulebook, rulebook
        return earlier

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if failure[0] is None:
            self.write_all()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is between_operators:
            return args[0]()
        kwargs, packet = kwargs or {}, getattr(func, "overloadpacket", None)
        if packet in _READ_NO_DATA:
            return func(*args, **kwargs)
        self._newest.clear()
        operands = tensors_in((*args, *kwargs.values()))
        written = list(args[:2]) if func is cache_write else written_by(func, args, kwargs)
        if self._blank:
            self._blank.difference_update(x.untyped_storage() for x in filter(is_plain_strided, written))
            if any(x.untyped_storage() in self._blank for x in filter(is_plain_strided, operands)):
                recorder.spoil()
        if packet in ALLOCATIONS:  # the code may be about to launch a kernel that no operator shows
            self.write_all()
            result = func(*args, **kwargs)
            self._blank.update([result.untyped_storage()] if is_plain_strided(result) and result.numel() else [])
        elif not all(map(is_plain_strided, operands)):
            self.write_all()
            result = func(*args, **kwargs)
        else:
            with torch._C.DisableTorchFunction():  # one of our ops arrives with the modes for those still on
                result = self._relay(func, args, kwargs, operands, written)
        given = {storage_of(x) for x in operands if is_plain_strided(x)}
        self._made.update(
            x.untyped_storage() for x in tensors_in([result]) if is_plain_strided(x) and storage_of(x) not in given
        )
        for x in filter(is_plain_strided, written):
            if x.untyped_storage() not in self._made:
                self._note_change(x)
                (self.filled if func is cache_write else self.written).append(x)
        return result

    def _note_change(self, x: Tensor) -> None:
        self._changed.setdefault(storage_of(x), []).append(byte_span(x))

    def _relay(
        self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Passes an operator on to torch, unless a fused launch absorbs it."""
        if any(map(self.pending.step_of, operands)):
            pair = None if kwargs else self.rulebook.pairs.get(func)
            if pair and (result := pair(self, *args)) is not None:
                return result
            self._release(x.untyped_storage() for x in operands)
        if written:
            self._write(
                lambda _, step: any(_share_memory(source, x) for source in step.sources.values() for x in written)
            )
        self.write(x for x in operands if not self.pending.is_usable(x))
        if (result := self._absorb(func, args, kwargs, operands)) is None:
            self.send()
            if func is cache_write and not self.rulebook.allows("attention"):
                return cache_write_reference(*args)
            return func(*args, **kwargs)
        if self.open:
            self._awaited.update(x.untyped_storage() for x in written)
        return result

    def _absorb(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        def ask(table: Rules) -> Any:
            if func not in table or isinstance(args[0], Number):
                return None
            is_asked = kwargs.keys() <= _KEYWORDS_OF_RULES or func is aten._to_copy.default
            return table[func](self, *args, **kwargs) if is_asked else None

        _, patterns, rules, _ = self.rulebook
        if func in self.plan.patterns and self.rulebook.allows("mlp"):
            patterns = self.plan.patterns
        if (result := ask(patterns)) is not None:
            return result
        are_written = not any(map(self.pending.step_of, operands))
        if are_written and (result := ask(rules)) is not None:
            return result
        if self.rulebook.allows("activation"):
            result = self.pending.put_off_pointwise(func, args, kwargs)
        if result is not None or are_written:
            return result
        self.write(operands)
        return ask(rules)

    def hold(self, like: Tensor, dtype: torch.dtype, op: Any, *args: Any, join: Callable[..., bool]) -> Tensor:
        """Puts one of our ops off until something reads its result. It then may `join` a launch, or else runs alone."""

        def into(*args: Any, out: Tensor) -> None:
            recorder.launch(op.into, (out,), *args)

        return self.pending.put_off(
            self.pending.allocate(like.shape, dtype, like.device), op, *args, into=into, join=join
        )

    def _release(self, storages: Iterable[UntypedStorage]) -> None:
        """Ends the wait of those that are held."""
        for storage in list(storages):
            if (step := self.pending.steps.get(storage)) and step.join:
                out = step.result_in(storage)
                if step.join(self, out, *step.args):
                    del self.pending.steps[storage]
                    self._awaited.add(storage)
                else:
                    self.write([out])

    def dispatch(self, op: Any, *args: Any) -> Any:
        """Lets a rule call an op in the place of the operator at hand. That may be fused in turn."""
        return self.__torch_dispatch__(op, (), args)

    def awaits(self, x: Tensor) -> bool:
        """Whether the open launch must run before `x` can be read."""
        step = self.pending.step_of(x)
        return self._awaits(step.reads if step else {storage_of(x)})

    def _awaits(self, storages: Collection[int]) -> bool:
        return self.open is not None and any(storage._cdata in storages for storage in self._awaited)

    def write(self, tensors: Iterable[Tensor | None]) -> None:
        """Writes those that are pending, ahead of the open launch unless they await it."""
        if due := {storage_of(x) for x in tensors if x is not None}:
            self._write(lambda storage, _: storage._cdata in due)

    def _write(self, is_due: Callable[[UntypedStorage, Step], bool]) -> None:
        if steps := [step for storage, step in self.pending.steps.items() if is_due(storage, step)]:
            if any(self._awaits(step.reads) for step in steps):
                self.send()
            self.pending.write(is_due, lambda step: not self._awaits(step.reads))

    def write_all(self) -> None:
        self.send()
        self._write(lambda *_: True)

    def send(self) -> None:
        launch, self.open = self.open, None
        self._awaited = self._newest.copy()
        if launch:
            recorder.launch(self._lookahead.run, launch)

    @property
    def has_put_off_launches(self) -> bool:
        """Whether a pending step would need a launch of its own, as attention weights that nobody reads would."""
        return not all(step.is_pointwise or step.join for step in self.pending.steps.values())

    def finish_layer(self, tensors: Sequence[Tensor]) -> Unfinished:
        """Writes all but what the next layer may join. Of derived tensors, it lists those that come from `tensors`."""
        if self._blank:
            recorder.spoil()
        self._release(self.pending.steps)
        if not self.matvec or self.matvec.epilogue:
            self.send()
        self._write(lambda *_: True)
        awaited: list[Tensor] = []
        template_of(self.open, lambda x: awaited.append(x) if x.untyped_storage() in self._awaited else None)
        storages = set(map(storage_of, tensors)) if self._derived else ()
        return Unfinished(self.matvec, awaited, [x for x in self._derived.values() if storage_of(x[0]) in storages])

    def resume(self, unfinished: Unfinished, filled: list[Tensor]) -> None:
        """Goes on after a layer that a program has run."""
        for cache in filled:
            self._note_change(cache)
        self.open, self._awaited = unfinished.launch, weakref.WeakSet(x.untyped_storage() for x in unfinished.awaited)
        self._derived.update((_identity_of(source), (source, x)) for source, x in unfinished.derived)

    def derive(self, source: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
        """`make(source)`, computed once for all the layers that are given the same tensor."""
        if (key := _identity_of(source)) not in self._derived:
            self._derived[key] = source, make(source)
        return self._derived[key][1]

    def is_weight(self, x: Any) -> bool:
        return isinstance(x, Tensor) and storage_of(x) in self.plan.weights

    def is_settled(self, x: Tensor) -> bool:
        """Whether no operator of the run has written it so far, so that a launch may read it before its wait."""
        if x.untyped_storage() in self._made:
            return False
        changed = self._changed.get(storage_of(x))
        return not (changed and any(map(_overlap, itertools.repeat(byte_span(x)), changed)))

    def unwritten(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """An output for the open launch, or for the one that the calling rule opens."""
        out = like.new_full(shape, math.nan) if self._poisons else like.new_empty(shape)
        self._awaited.add(out.untyped_storage())
        self._newest.add(out.untyped_storage())
        self._made.add(out.untyped_storage())
        return out

    def add_epilogue(
        self,
        epilogue: int,
        views: Sequence[Tensor],
        operands: Sequence[Tensor],
        out: Tensor | None = None,
        **settings: Any,
    ) -> Any:
        """`views` are outputs of the open launch, and `operands` must not await it. Gives the results, or None.

        `out` is the memory for a single result, if that has some already.
        """
        launch = self.matvec
        if not launch or launch.epilogue or not matvec.takes(launch.x, *operands) or any(map(self.awaits, operands)):
            return None
        layers = _carve(launch.layers, views)
        if not layers or (epilogue == matvec.GATE and len(layers) > 2):
            return None
        if any(len(layer.weight) % settings.get("head_size", 1) for layer in layers):
            return None
        self.write(operands)
        sources = views[:1] if epilogue == matvec.GATE else views
        results = [self.unwritten(view, view.shape) for view in sources] if out is None else [out]
        for layer, result in zip(layers, results, strict=False):
            layer.result = result.view(layer.out.shape)
        self.open = replace(launch, layers=layers, epilogue=epilogue, **settings)
        return results[0] if len(results) == 1 else tuple(results)

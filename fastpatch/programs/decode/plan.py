"""What the patterns know beyond their trace: about the step, and about the launches that came earlier in its run."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.ops.core.operands import byte_span, storage_of
from fastpatch.programs.decode.lookahead import Lookahead, Reads
from fastpatch.programs.decode.views import layout_of, overlap

Kinds = frozenset[str] | None  # of patch; None stands for all
Derivation = Callable[[Tensor], Tensor]


@dataclass
class Plan:
    """What the runs of one step share."""

    weights: Collection[int]  # the storages that it does not write, and so may be read early
    device: torch.device
    reads: list[Reads] = field(default_factory=list)  # of each launch of linear layers, in the last run
    barriers: set[Hashable] = field(default_factory=set)  # operators after which all must be written
    kinds: Kinds = None
    launched: list[str] = field(default_factory=list)  # the name of each launch in the last run, but for its repeats
    has_unseen_kernels: bool = False  # which a capture has found, though no operator showed them

    def for_another_function(self) -> "Plan":
        """One that knows the same about the model, and whose runs leave this one alone."""
        return replace(self, reads=[], launched=[])


class Run:
    """One run of a step. `fuse` applies a function to a tensor in a run of its own."""

    def __init__(self, plan: Plan, fuse: Callable[[Derivation, Tensor], Tensor]) -> None:
        self.plan, self.kinds, self.fuse = plan, plan.kinds, fuse
        self.lookahead = Lookahead(plan.reads)
        self.made = weakref.WeakSet[UntypedStorage]()
        self._changed: dict[int, list[range]] = {}  # by storage, the bytes that launches have changed in place
        self._derived = weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, Tensor]]()

    def allows(self, kind: str | None) -> bool:
        return kind is None or self.kinds is None or kind in self.kinds

    def is_weight(self, x: Any) -> bool:
        return isinstance(x, Tensor) and storage_of(x) in self.plan.weights

    def note_changes(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._changed.setdefault(storage_of(x), []).append(byte_span(x))
            self._derived.pop(x.untyped_storage(), None)

    def is_settled(self, x: Tensor) -> bool:
        """Whether no launch of the run has written it so far, so that the next may read it before its wait."""
        if x.untyped_storage() in self.made:
            return False
        if not (changed := self._changed.get(storage_of(x))):
            return True
        span = byte_span(x)
        return not any(overlap(span, other) for other in changed)

    def derive(self, make: Derivation, source: Tensor) -> Tensor:
        """`make(source)`, computed once for all the layers that are given the same tensor."""
        known = self._derived.setdefault(source.untyped_storage(), {})
        if (key := (make, source.dtype, layout_of(source))) not in known:
            known[key] = self.fuse(make, source)
        return known[key]

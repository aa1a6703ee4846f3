"""A forward pass at one shape, or for one bucket of lengths: its graph, and the checks that earn it trust."""

import contextlib
import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpatch.graphs import payoff
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.capture import ConditionFailed, Graph, reference, trial
from fastpatch.graphs.closeness import precision_of
from fastpatch.graphs.exact import exact_rows
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.graphs.host_reads import Noted
from fastpatch.graphs.recording import SharedMemory
from fastpatch.ops.core.operands import storage_of, tensors_in
from fastpatch.passes import padding
from fastpatch.passes.call import Call
from fastpatch.passes.checks import are_close, are_equal
from fastpatch.passes.padding import Bucket
from fastpatch.passes.tree import Flat, cloned
from fastpatch.patching.programs.watchers import Programs, programs

Result = TypeVar("Result")
_with_programs = functools.partial(programs, Programs.WATCHED)  # so that a graph holds the launches of an eager call


class RoundsOtherwise(NotReplayable):
    """A prompt's graph has other kernels than its eager call. So would the graphs of the model's parts."""


class ForwardPass:
    """It is checked on a real call that has just run eagerly, and on other inputs or else the next such call.

    With `is_exact`, a replay must give the eager call's very bits.
    """

    draws = False

    def __init__(self, bucket: Bucket | None = None, *, is_exact: bool = False) -> None:
        self._bucket, self._is_exact = bucket, is_exact
        self._crops: padding.Crops = []
        self.hazards: frozenset[str] = frozenset()  # of the call on which padding was shown to be harmless
        self._inputs: list[Any] = []
        self._precision = torch.float32
        self.graph: Graph[Flat] | None = None
        self.is_trusted = False
        self.saving = 0.0  # the seconds that a replay saves

    @property
    def nbytes(self) -> int:
        """Beside its graphs' memory."""
        return sum(x.nbytes for x in tensors_in(self._inputs))

    def record(self, call: Call, model: nn.Module, state: ModelState, memory: SharedMemory) -> None:
        if self._bucket:
            self._crops = padding.prove_harmless(self._bucket, call, model)
        static = self._static_copy(self._bucket.padded(call) if self._bucket else call, model)
        self.graph = self._captured(static.run, self._warmed_up(Call.run, static), static.device, state, memory)
        # LongRoPE writes a buffer on each call. Padding is not shown to leave what is written alone.
        self._require_pure(set() if self._bucket else set(state.guards.storages) - state.guards.parameter_storages)

    def _static_copy(self, call: Call, model: nn.Module) -> Call:
        static = call.copy()
        self._inputs, self._precision = static.leaves, precision_of(model)
        return static

    def _warmed_up(self, run: Callable[[Call], object], static: Call) -> Noted:
        """Makes the trial that a capture needs. In one, transformers takes the path for padding even without any."""
        full = {at for at, x in static.masks.items() if x.dim() == 2 and x.shape[1] > 1 and x.all()}
        holed = static.with_leaves(
            [F.pad(x[:, :-1], (0, 1)) if at in full else x for at, x in enumerate(static.leaves)]
        )

        def warm_up() -> None:
            for variant in (static, holed) if full else (static,):
                run(variant)

        trial(warm_up, static.device, _with_programs, noted=(noted := Noted()), draws=self.draws)
        return noted

    def _captured(
        self,
        function: Callable[[], Result],
        noted: Noted,
        device: torch.device,
        state: ModelState,
        memory: SharedMemory,
    ) -> Graph[Result]:
        try:
            graph = Graph(
                function,
                device,
                noted,
                mode=_with_programs,
                borrowed=state.guards.storages,
                draws=self.draws,
                memory=memory,
                precision=self._precision,
            )
        finally:
            torch.clear_autocast_cache()  # an autocast inside the model may have cached casts that never ran
        state.depend_on(graph.storages)
        return graph

    def _require_pure(self, writable: Collection[int] = ()) -> None:
        assert self.graph
        if any(storage_of(x) not in writable for x in self.graph.written):
            raise NotReplayable("it changes its inputs or the model in place")

    def _load(self, call: Call) -> None:
        bucket, pairs = self._bucket, zip(self._inputs, call.leaves, strict=True)
        statics, sources = zip(*[pair for pair in pairs if isinstance(pair[0], Tensor)], strict=True)
        targets = list(statics)
        if bucket and (padded := [at for at, x in enumerate(sources) if x.shape != statics[at].shape]):
            torch._foreach_zero_([statics[at] for at in padded])
            for at in padded:
                targets[at] = bucket.window(statics[at], sources[at].shape[1])
        torch._foreach_copy_(targets, sources)

    def _handed_out(self, result: Flat, call: Call) -> Flat:
        """A trial takes this path too: it checks what a caller gets, and loads the copy's kernel before a replay."""
        if not self._bucket:
            return Flat(result.structure, cloned(result.leaves))
        result = self._bucket.cropped(result, self._crops, padding.length_of(call))
        result = Flat(result.structure, cloned(result.leaves))
        if padding.holds_nan(result):  # as from a row of a table that only the padding looks up
            raise NotNow("its outputs held NaN, which the padding may have caused")
        return result

    def replay(self, call: Call, then: Callable[[Flat], Flat] = lambda result: result) -> Flat:
        """The result is the caller's to keep. `then` may add to it while the GPU is still busy."""
        assert self.graph
        with torch.no_grad():
            self._load(call)
            return self.graph.replay(lambda result: then(self._handed_out(result, call)))

    def trial(self, call: Call) -> Flat:
        assert self.graph
        self._load(call)
        with self._as_in_the_eager_call():
            return self._handed_out(self.graph.trial(), call)

    def check(self, call: Call, eager: Flat, *, may_round: bool = False) -> float:
        """Gives the time of a replay. A router's tie may fail this, so it is a passing failure."""

        def exact() -> Flat:
            with self._as_in_the_eager_call():
                return reference(call.run, call.device, exact_rows, self.draws)

        replayed, seconds = payoff.replay_seconds(lambda: self.trial(call), call.device)
        is_exact = self._is_exact and not may_round
        if is_exact and not are_equal(replayed, eager):
            raise RoundsOtherwise("a replayed prompt would round otherwise than an eager one")
        if not (is_exact or are_close(replayed, eager, self._precision, exact)):
            raise NotNow("a replayed pass differs from an eager one")
        return seconds

    def check_on_other_inputs(self, call: Call) -> float | None:
        """Shows what the graph has frozen, without waiting for another call. None if it cannot.

        A graph always takes the path for padding. An eager call drops a mask that hides nothing, and a model may then
        compute something else. So if this call has padding, the other one has none. That one may round otherwise,
        so a pass that must be exact is then checked with the padding too.
        """
        if (shifted := call.shifted()) is None:
            return None
        for other in filter(None, (shifted.unmasked(), shifted)):
            try:
                with explained():
                    eager = trial(other.run, call.device, _with_programs)
            except NotReplayable:  # the model cares where its tokens are
                continue
            with contextlib.suppress(ConditionFailed):  # then the graph itself refuses such a call
                seconds = self.check(other, eager, may_round=other is not shifted)
                if other is shifted or not self._is_exact:
                    return seconds
        return None

    def _as_in_the_eager_call(self) -> AbstractContextManager[None]:
        """For a pass that draws random numbers, to draw the same ones."""
        return contextlib.nullcontext()

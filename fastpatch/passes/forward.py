"""A forward pass at one shape: its graph, and the checks that earn it trust."""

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
from fastpatch.graphs.exact import precise_rows
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.graphs.host_reads import Noted
from fastpatch.graphs.recording import SharedMemory
from fastpatch.ops.core.operands import storage_of, tensors_in
from fastpatch.passes.call import Call, hides_nothing
from fastpatch.passes.checks import are_close, are_equal
from fastpatch.passes.host_inputs import HostInputs
from fastpatch.passes.tree import Flat, cloned
from fastpatch.patching.programs.missing import ProgramMissing
from fastpatch.patching.programs.watchers import ProgramUse, programs

Result = TypeVar("Result")
ROUNDS_OTHERWISE = "a replay would round otherwise than an eager call"
_MOST_MISSING_PROGRAMS = 4  # that are traced for one recording
_with_programs = functools.partial(programs, ProgramUse.WATCHED)  # so that a graph holds the launches of an eager call


class RoundsOtherwise(NotReplayable):
    """A graph has other kernels than its eager call. So would the graphs of the model's parts."""


def _copy_of(result: Flat) -> Flat:
    return Flat(result.structure, cloned(result.leaves))


class ForwardPass:
    """It is checked on a real call that has just run eagerly, and on other inputs or else the next such call.

    A replay must give the eager call's very bits, so that no result depends on when its shape was recorded.
    """

    draws = False

    def __init__(self) -> None:
        self._needs_padding = False  # An eager call drops a mask that hides nothing, and may then take other kernels.
        self._inputs: list[Any] = []
        self._host_inputs: HostInputs | None = None
        self._precision = torch.float32
        self.graph: Graph[Flat] | None = None
        self.is_trusted = False
        self.saving = 0.0  # the seconds that a replay saves

    @property
    def nbytes(self) -> int:
        """Beside its graphs' memory."""
        return sum(x.nbytes for x in tensors_in(self._inputs))

    def record(self, call: Call, model: nn.Module, state: ModelState, memory: SharedMemory) -> None:
        for _ in range(_MOST_MISSING_PROGRAMS):
            try:
                return self._record(call, model, state, memory)
            except ProgramMissing as missing:
                call_to_trace = missing.call_to_trace()
            with self._as_in_the_eager_call():
                trial(call_to_trace, call.device, _with_programs, draws=self.draws)
        self._record(call, model, state, memory)

    def _record(self, call: Call, model: nn.Module, state: ModelState, memory: SharedMemory) -> None:
        static = self._static_copy(call, model)
        self._host_inputs = HostInputs(call.host_inputs, call.device) if call.host_inputs else None
        noted = self._warmed_up(self._run, static)
        self.graph = self._captured(functools.partial(self._run, static), noted, static.device, state, memory)
        self._require_pure(set(state.guards.storages) - state.guards.parameter_storages)  # LongRoPE writes a buffer
        self._disown_result(memory)

    def _run(self, static: Call) -> Flat:
        if self._host_inputs:
            return self._host_inputs.run(lambda leaves: static.with_leaves(leaves).run(), static.leaves)
        return static.run()

    def _disown_result(self, memory: SharedMemory) -> None:
        """The graphs of other shapes may then use its memory, as a caller only ever gets a copy."""
        assert self.graph
        self.graph.result = Flat(self.graph.result.structure, list(map(memory.disowned, self.graph.result.leaves)))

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
        pairs = [pair for pair in zip(self._inputs, call.leaves, strict=True) if isinstance(pair[0], Tensor)]
        statics, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(statics, sources)

    def serves(self, call: Call) -> bool:
        """Whether a replay would have the eager call's bits. It may wait for the GPU, and loads the host inputs."""
        if self._host_inputs and not self._host_inputs.load(call.leaves):
            return False
        return not (self._needs_padding and any(hides_nothing(x) for x in call.masks.values() if x.dim() == 2))

    def replay(self, call: Call, then: Callable[[Flat], Flat] = lambda result: result) -> Flat:
        """The result is the caller's to keep. `then` may add to it while the GPU is still busy."""
        assert self.graph
        with torch.no_grad():
            self._load(call)
            return self.graph.replay(lambda result: then(_copy_of(result)))

    def trial(self, call: Call) -> Flat:
        """It copies the result as a replay does, which loads that copy's kernel ahead of time."""
        assert self.graph
        self._load(call)
        with self._as_in_the_eager_call():
            return _copy_of(self.graph.trial())

    def check(self, call: Call, eager: Flat) -> float:
        """Gives the time of a replay."""
        replayed, seconds = payoff.replay_seconds(lambda: self.trial(call), call.device)
        if not are_equal(replayed, eager):
            self._require_only_rounding(call, replayed, eager)
        return seconds

    def _require_only_rounding(self, call: Call, replayed: Flat, eager: Flat) -> None:
        """Other bits will do only if two eager calls differ too, as where a kernel adds with atomics."""
        self._require_close(call, replayed, eager)
        if are_equal(trial(call.run, call.device, _with_programs), eager):
            raise RoundsOtherwise(ROUNDS_OTHERWISE)

    def _require_close(self, call: Call, replayed: Flat, eager: Flat) -> None:
        """A router's tie may fail this, so it is a passing failure."""

        def precise() -> Flat:
            with self._as_in_the_eager_call():
                return reference(call.run, call.device, precise_rows, self.draws)

        if not are_close(replayed, eager, self._precision, precise):
            raise NotNow("a replayed pass differs from an eager one")

    def check_on_other_inputs(self, call: Call) -> float | None:
        """Shows what the graph has frozen, without waiting for another call. None if it cannot.

        A graph always takes the path for padding. So if this call has padding, one without is tried too, and the graph
        serves such calls only if it has their bits.
        """
        if (shifted := call.shifted()) is None:
            return None
        if unmasked := shifted.unmasked():
            try:
                self._needs_padding = self._seconds_on(unmasked) is None
            except RoundsOtherwise:
                self._needs_padding = True
        return self._seconds_on(shifted)

    def _seconds_on(self, call: Call) -> float | None:
        """Checks a call that nobody has made. None if the model or the graph refuses it."""
        try:
            with explained():
                eager = trial(call.run, call.device, _with_programs)
        except NotReplayable:  # the model cares where its tokens are
            return None
        with contextlib.suppress(ConditionFailed):
            return self.check(call, eager)
        return None

    def _as_in_the_eager_call(self) -> AbstractContextManager[None]:
        """For a pass that draws random numbers, to draw the same ones."""
        return contextlib.nullcontext()

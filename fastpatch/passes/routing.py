"""One call of a forward: replayed if a trusted graph fits, else run eagerly, and recorded once that has cost enough."""

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastpatch.graphs import memory, payoff, recording
from fastpatch.graphs.cache import CHANGED, GraphLease, ModelState
from fastpatch.graphs.capture import ConditionFailed, capture_context
from fastpatch.graphs.failures import BEING_CHECKED, NotNow, NotReplayable, OwnCode, explained
from fastpatch.graphs.outcome import Outcome
from fastpatch.graphs.payoff import CaptureBudget, Timing
from fastpatch.passes import node, padding
from fastpatch.passes.call import Call, differentiable, hand_over, hides_nothing, result_of
from fastpatch.passes.forward import ForwardPass, RoundsOtherwise
from fastpatch.passes.graphs import PassGraphs, ShapeStats, Workspace
from fastpatch.passes.training import TrainingPass, root_of
from fastpatch.passes.tree import Flat
from fastpatch.patching.programs.watchers import Programs, programs
from fastpatch.patching.small_calls import fusing_small_calls

NOT_PAID_FOR = "its shape had not yet lost the time that a recording takes"
_ROOM_FOR_CHECKS = 3  # times the memory that the eager call has left in use


@dataclass
class _Choice:
    """The pass that a call will replay or check, and where that is kept."""

    stats: ShapeStats
    lease: GraphLease
    key: Hashable
    step: ForwardPass
    trained: list[Tensor]  # the weights that need a gradient


@dataclass
class Router:
    model: nn.Module
    graphs: PassGraphs
    outcome: Outcome
    call: Call
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    eager: Callable[[bool], Any]  # makes the call as it was written, and is told whether the parts inside may replay
    is_training: bool
    longest: float  # of a text that may be padded
    # That of the generate call whose prompt this is. A prompt gives the same bits whether or not it replays.
    decoding: CaptureBudget | None

    def run(self) -> Any:
        choice = result = None
        candidates: list[ShapeStats] = []
        try:
            with explained():
                candidates = self._candidates()
                choice = self._choose(candidates)
                if choice.step.is_trusted:
                    result = self._replay(choice)
        except NotReplayable as failure:
            self.outcome.reason, choice = str(failure), None
        if choice and result is None:
            return self._run_and_check(choice)
        if result is not None:
            self.outcome.steps += 1
            return hand_over(result, self.arguments[1])
        return self._run_eagerly(candidates)

    def _run_eagerly(self, candidates: list[ShapeStats]) -> Any:
        """The last call before a recording is waited for, which shows whether the host is its limit at all."""
        eager = functools.partial(self.eager, self.graphs.has_refused)
        if due := [stats for stats in candidates if stats.eager_calls + 1 == stats.calls_to_record]:
            output, timing = payoff.timed(eager, self.call.device)
        else:
            start, output = payoff.clock(), eager()
            timing = Timing(payoff.clock() - start, 0.0)
        for stats in candidates:
            stats.note_eager_call(timing.host)
        for stats in due:
            stats.note_backlog(timing)
        return output

    def _candidates(self) -> list[ShapeStats]:
        """The call's own shape, and then its bucket if it has one."""
        call, graphs = self.call, self.graphs
        inputs = differentiable(call.leaves) if self.is_training else ()
        shape = graphs.stats((call.key, self.decoding is None, call.packing(self.arguments[1]), *inputs))
        if shape.is_new and (bucket := padding.bucket_for(call, self.arguments[1], self.longest)):
            shape.in_bucket = graphs.stats(bucket.key(call))
            shape.in_bucket.bucket = bucket
        shape.is_new = False
        candidates = [shape, shape.in_bucket] if shape.in_bucket and not shape.in_bucket.refuses_padding else [shape]
        for stats in candidates:
            stats.note_call()
        return candidates

    def _choose(self, candidates: list[ShapeStats]) -> _Choice:
        """A pass that exists, or else a new one that has been paid for. Raises if there is neither."""
        graphs = self.graphs
        usable = [stats for stats in candidates if stats.has_graph or graphs.is_paid_for(stats, self.decoding)]
        usable = [stats for stats in usable if not stats.bucket or self._hazards is not None]
        if usable and (state := graphs.find_state()):
            for stats in usable:
                if stats.has_graph and (choice := self._lease(state, stats, may_record=False)):
                    return choice
        for stats in [stats for stats in usable if graphs.is_paid_for(stats, self.decoding)][-1:]:
            stats.eager_calls = 0
            try:
                with graphs.budget.spending():
                    state = graphs.new_state(self.model, self.call.device)
                if choice := self._lease(state, stats, may_record=True):
                    return choice
            except NotReplayable as failure:
                self._note(stats, failure)
                raise
        raise NotNow(next((stats.failure for stats in candidates if stats.failure), NOT_PAID_FOR))

    @functools.cached_property
    def _hazards(self) -> frozenset[str] | None:
        return padding.hazards_of(self.call)

    def _lease(self, state: ModelState, stats: ShapeStats, *, may_record: bool) -> _Choice | None:
        key, trained = (stats,), list[Tensor]()
        if self.is_training:
            if state.guards.has_backward_hooks:
                raise NotNow("a module has a backward hook")
            weights = state.guards.weights()
            trained = [x for x in weights if x.requires_grad]
            # A mask that hides nothing takes another attention kernel, whose dropout may draw other masks.
            unpadded = [hides_nothing(mask) for mask in self.call.masks.values() if mask.dim() == 2]
            key += (bytes([x.requires_grad for x in weights]), *unpadded)  # type: ignore[assignment]
        if may_record:
            state.backoff.require_none(key)
        # The shapes of a training step share one pool for their activations.
        lease = self.graphs.lease(state, None if self.is_training else key, self.call.device, has_recurred=True)
        hazards = (stats.bucket and self._hazards) or frozenset()
        if (step := lease.entry and lease.entry.passes.get(key)) is None or not hazards <= step.hazards:
            if not may_record:
                lease.release()
                return None
            if step or not lease.entry:  # A bucket's graph that is replaced takes its memory with it.
                lease.entry = Workspace()
            step = TrainingPass() if self.is_training else ForwardPass(stats.bucket, is_exact=bool(self.decoding))
            step.hazards = hazards
        return _Choice(stats, lease, key, step, trained)

    def _replay(self, choice: _Choice) -> Flat:
        step, lease = choice.step, choice.lease
        try:
            with explained():
                if isinstance(step, TrainingPass):
                    result = node.replay(step, self.call, lease, choice.trained)  # which keeps the lease
                else:
                    result = step.replay(self.call)
                    lease.release()
        except NotReplayable as failure:
            self._fail(choice, failure)
            lease.release()
            raise
        self.graphs.budget.saved += step.saving
        return result

    def _run_and_check(self, choice: _Choice) -> Any:
        """Returns the eager call's output, whatever becomes of the graph."""
        step, lease, device, graphs = choice.step, choice.lease, self.call.device, self.graphs
        lease.entry.passes.pop(choice.key, None)  # in case the eager call raises
        self.outcome.reason = BEING_CHECKED
        if isinstance(step, TrainingPass):
            step.random_state = recording.generator_of(device).get_state()

        def eager() -> tuple[Any, Timing]:
            # A forward fuses as its graph will. A checkpoint's second run would not, and must match its first.
            with contextlib.nullcontext() if self.is_training else fusing_small_calls(), programs(Programs.WATCHED):
                return payoff.timed(lambda: self.eager(False), device)

        try:
            in_use = memory.in_use(device)
            (output, timing), failure = graphs.watch(lease.state, self.model, device, eager, traces=step.graph is None)
            try:
                if failure:
                    raise failure
                with graphs.budget.spending(), capture_context(device):
                    self._check(choice, output, timing, memory.in_use(device) - in_use)
                lease.entry.keep(choice.key, step)
                choice.stats.has_graph, choice.stats.failure = True, ""
                return output
            except NotReplayable as error:
                self._fail(choice, error)
                has_cycle = error.__context__ is not None
            finally:
                del failure  # it would be in a cycle with this frame
        finally:
            lease.release()
        if has_cycle and step.graph is not None:
            choice.step = step = ForwardPass()
            with graphs.budget.spending():
                gc.collect()  # the frames of the exception behind the failure hold its memory in a cycle
        return output

    def _check(self, choice: _Choice, output: Any, timing: Timing, nbytes: int) -> None:
        step, stats, call, state = choice.step, choice.stats, self.call, choice.lease.state
        if not call.is_unchanged(*self.arguments):
            raise OwnCode("it changes a list or a dictionary that it is given")
        eager = result_of(output, self.arguments[1])
        if self.is_training:
            root_of(eager)
        elif differentiable(eager.leaves):
            raise NotReplayable("its outputs need a gradient, though no input or weight does")
        if stats.bucket and state.runs_user_code:  # it may branch on a length that no check tries
            raise OwnCode("code of your own is not padded")
        if is_new := step.graph is None:
            workspace, counted = choice.lease.entry, choice.lease.counted_bytes
            payoff.require_host_bound(timing)
            memory.require_within_budget(call.device, max(nbytes, stats.nbytes) - counted, stats.previous)
            memory.make_room(call.device, _ROOM_FOR_CHECKS * nbytes)
            step.record(call, self.model, state, workspace.memory)
            self.graphs.budget.recordings += 1
            stats.nbytes = workspace.nbytes + step.nbytes
            memory.require_within_budget(call.device, stats.nbytes - counted, stats.previous)
        seconds: float | None = step.check(call, eager)
        if is_new:  # A graph's first replay is slower than the rest, and cannot show what it has frozen.
            seconds = step.check_on_other_inputs(call)
        if not self.graphs.holds(state):  # another thread has changed it
            raise NotNow(CHANGED)
        if seconds is not None:
            payoff.require_faster(seconds, eager_seconds := stats.fastest + timing.backlog)
            step.is_trusted, step.saving = True, eager_seconds - seconds

    def _fail(self, choice: _Choice, failure: NotReplayable) -> None:
        choice.lease.entry.passes.pop(choice.key, None)
        if not isinstance(failure, NotNow):
            choice.lease.state.backoff.note(choice.key, failure)
        self._note(choice.stats, failure)

    def _note(self, stats: ShapeStats, failure: NotReplayable) -> None:
        """The shape then starts paying for its next try, which is the dearer for the time that this one has cost."""
        self.outcome.reason = stats.failure = str(failure)
        is_lasting = not isinstance(failure, NotNow)
        stats.refuses_padding |= is_lasting and stats.bucket is not None
        may_spare_parts = is_lasting and not isinstance(failure, RoundsOtherwise)
        self.graphs.has_refused |= may_spare_parts or isinstance(failure, OwnCode | ConditionFailed)

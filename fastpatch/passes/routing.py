"""One call of a forward: replayed if a trusted graph fits, else run eagerly, and recorded once that has cost enough."""

import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fastpatch.graphs import memory, payoff, recording
from fastpatch.graphs.cache import CHANGED, GraphLease, ModelState
from fastpatch.graphs.capture import ConditionFailed, capture_context
from fastpatch.graphs.failures import BEING_CHECKED, NotNow, NotReplayable, OwnCode, explained
from fastpatch.graphs.outcome import Outcome
from fastpatch.graphs.payoff import CaptureBudget, Timing
from fastpatch.passes import node
from fastpatch.passes.call import Call, differentiable, hand_over, hides_nothing, result_of
from fastpatch.passes.forward import ROUNDS_OTHERWISE, ForwardPass, RoundsOtherwise
from fastpatch.passes.graphs import CALLS_TO_RECORD, PassGraphs, ShapeStats, Workspace
from fastpatch.passes.host_inputs import NeedsTheValue
from fastpatch.passes.training import TrainingPass, root_of
from fastpatch.passes.tree import Flat
from fastpatch.patching.programs.watchers import ProgramUse, programs

NOT_PAID_FOR = "its shape had not yet lost the time that a recording takes"
_OTHER_BRANCH = "it took another branch on a number than its graph has"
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
    decoding: CaptureBudget | None  # of the generate call whose prompt this is
    takes_host_inputs: bool = False
    _any_values: ShapeStats | None = None  # of the calls that differ from this one only in their values on the host

    def run(self) -> Any:
        stats = choice = result = None
        try:
            with explained():
                stats = self._stats()
                choice = self._choose(stats)
                if choice.step.is_trusted:
                    result = self._replay(choice)
        except NotReplayable as failure:
            self.outcome.reason, choice = str(failure), None
        if choice and result is None:
            return self._run_and_check(choice)
        if result is not None:
            self.outcome.steps += 1
            return hand_over(result, self.arguments[1])
        return self._run_eagerly(stats)

    def _run_eagerly(self, stats: ShapeStats | None) -> Any:
        """The last call before a recording is waited for, which shows whether the host is its limit at all."""
        eager = functools.partial(self.eager, self.graphs.has_refused)
        if stats is None:
            return eager()
        if stats.eager_calls + 1 == CALLS_TO_RECORD:
            output, timing = payoff.timed(eager, self.call.device)
            stats.note_eager_call(timing.host)
            stats.note_backlog(timing)
        else:
            start, output = payoff.clock(), eager()
            stats.note_eager_call(payoff.clock() - start)
        return output

    def _stats(self) -> ShapeStats:
        if self.takes_host_inputs and (values := self.call.host_values()):
            any_values = self._any_values = self.graphs.stats(replace(self.call, host_inputs=tuple(values)).key)
            any_values.note_values(values)
            self.call = replace(self.call, host_inputs=() if any_values.needs_values else any_values.host_inputs)
        inputs = differentiable(self.call.leaves) if self.is_training else ()
        stats = self.graphs.stats((self.call.key, self.call.packing(self.arguments[1]), *inputs))
        stats.note_call()
        return stats

    def _choose(self, stats: ShapeStats) -> _Choice:
        """A pass that exists, or else a new one that has been paid for. Raises if there is neither."""
        graphs = self.graphs
        state = graphs.find_state() if stats.has_graph else None
        if state and (choice := self._lease(state, stats, may_record=False)):
            return choice
        if graphs.is_paid_for(stats, self.decoding):
            stats.eager_calls = 0
            try:
                with graphs.budget.spending():
                    state = graphs.new_state(self.model, self.call.device)
                if choice := self._lease(state, stats, may_record=True):
                    return choice
            except NotReplayable as failure:
                self._note(stats, failure)
                raise
        raise NotNow(stats.failure or NOT_PAID_FOR)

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
        lease = self.graphs.lease(state, None, self.call.device, has_recurred=True)  # All shapes share one pool.
        if (step := lease.entry and lease.entry.passes.get(key)) is None:
            if not may_record:
                lease.release()
                return None
            lease.entry = lease.entry or Workspace()
            step = TrainingPass() if self.is_training else ForwardPass()
        elif not step.serves(self.call):
            lease.release()
            raise NotNow(_OTHER_BRANCH if self.call.host_inputs else ROUNDS_OTHERWISE)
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
            with programs(ProgramUse.WATCHED):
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
        if self._any_values and self.call.host_inputs and isinstance(failure, NeedsTheValue | RoundsOtherwise):
            self._any_values.needs_values = True
        if not isinstance(failure, NotNow):
            choice.lease.state.backoff.note(choice.key, failure)
        self._note(choice.stats, failure)

    def _note(self, stats: ShapeStats, failure: NotReplayable) -> None:
        """The shape then starts paying for its next try, which is the dearer for the time that this one has cost."""
        self.outcome.reason = stats.failure = str(failure)
        may_spare_parts = not isinstance(failure, NotNow | RoundsOtherwise)
        self.graphs.has_refused |= may_spare_parts or isinstance(failure, OwnCode | ConditionFailed)

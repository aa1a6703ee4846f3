"""One call of a forward: replayed if a trusted graph fits, else run eagerly, and recorded if it has recurred."""

import contextlib
import gc
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from fastpatch.generation.outcome import Outcome
from fastpatch.graphs import pool, recording
from fastpatch.graphs.capture import ConditionFailed, for_any_call
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.passes import node, padding, payoff
from fastpatch.passes.call import Call, hand_over, result_of
from fastpatch.passes.forward import ForwardPass
from fastpatch.passes.graphs import Hold, PassGraphs, Sighting
from fastpatch.passes.training import TrainingPass, differentiable
from fastpatch.passes.tree import Flat

FIRST_SIGHT, BEING_CHECKED = "it was the first call of its shape", "its graph was being checked"
LENGTHS_FOR_A_BUCKET = 4  # a chat's growing prompt passes through a bucket in fewer, and never comes back
_ROOM_FOR_CHECKS = 3  # times the memory that the eager call has left in use


class Router:
    """`eager` makes the call as it was written. It is told whether the models inside may replay."""

    _shape: Sighting

    def __init__(
        self,
        model: nn.Module,
        graphs: PassGraphs,
        outcome: Outcome,
        eager: Callable[[bool], Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._model, self._graphs, self._outcome, self._eager, self._kwargs = model, graphs, outcome, eager, kwargs

    def forward(self, call: Call, settings: padding.TextSettings) -> Any:
        return self._run(call, lambda: self._find_forward(call, settings))

    def train(self, call: Call) -> Any:
        return self._run(call, lambda: self._find_training(call))

    def _run(self, call: Call, find: Callable[[], Hold]) -> Any:
        hold = result = None
        with self._outcome.standing_down():
            hold = find()
        if hold and not hold.entry.is_trusted:
            try:
                return self._run_and_check(call, hold)
            finally:
                hold.release()
        if hold:
            with self._outcome.standing_down():
                result = self._replay(call, hold)
        del hold
        self._graphs.allowance.earn(replayed=result is not None, eager=result is None)
        if result is None:
            return self._eager(self._graphs.has_refused)
        self._outcome.steps += 1
        return hand_over(result, self._kwargs)

    def _find_forward(self, call: Call, settings: padding.TextSettings) -> Hold:
        graphs = self._graphs
        self._shape = shape = graphs.sighting(call.key)
        if not shape.count and (bucket := padding.bucket_for(call, self._kwargs, settings)):
            shape.bucket, shape.in_bucket = bucket, graphs.sighting(bucket.key(call))
            shape.in_bucket.count += 1
        shape.count += 1
        has_recurred, lengths = shape.count > 1, shape.in_bucket.count if shape.in_bucket else 0
        is_varied = lengths >= (2 if has_recurred else LENGTHS_FOR_A_BUCKET)
        if not (has_recurred or is_varied):
            raise NotNow(FIRST_SIGHT)
        hold = graphs.hold(self._model, call.device)
        if is_varied and padding.can_pad(call):
            try:
                return self._leased(hold, shape.in_bucket, call, lambda: ForwardPass(shape.bucket))
            except NotReplayable as failure:
                if isinstance(failure, NotNow) or not has_recurred:
                    raise
        if not has_recurred:
            raise NotNow(FIRST_SIGHT)
        return self._leased(hold, shape, call, ForwardPass)

    def _find_training(self, call: Call) -> Hold:
        # A mask that hides nothing takes another attention kernel, whose dropout may draw other masks.
        unpadded = [bool(mask.all()) for mask in call.masks.values()]
        self._shape = shape = self._graphs.sighting((call.key, *unpadded, *differentiable(call.leaves)))
        shape.count += 1
        if shape.count == 1:
            raise NotNow(FIRST_SIGHT)
        hold, roots = self._graphs.hold(self._model, call.device), self._graphs.roots.get(call.structure)
        if hold.weights.has_backward_hooks:
            raise NotNow("a module has a backward hook")
        key = shape, bytes([x.requires_grad for x in hold.weights.all()]), roots
        return self._leased(hold, key, call, lambda: TrainingPass(hold.weights, roots), shares_memory=True)

    def _leased(
        self, hold: Hold, key: Hashable, call: Call, make: Callable[[], ForwardPass], shares_memory: bool = False
    ) -> Hold:
        hold.lease(key, call.device, shares_memory=shares_memory)
        if hold.entry is None:
            try:
                self._graphs.allowance.spend()
            except NotNow:
                hold.release()  # the next call may need the graphs that share this memory
                raise
            hold.entry = make()
        return hold

    def _replay(self, call: Call, hold: Hold) -> Flat:
        hold.count_replay()
        try:
            with explained():
                if isinstance(hold.entry, TrainingPass):
                    return node.replay(hold.entry, call, hold)
                result = hold.entry.replay(call)
        except NotReplayable as failure:
            hold.fail(failure)
            hold.release()
            if isinstance(failure, ConditionFailed):
                self._graphs.has_refused = True
            raise
        hold.release()
        return result

    def _run_and_check(self, call: Call, hold: Hold) -> Any:
        """Returns the eager call's output, whatever becomes of the graph."""
        step, device, guards = hold.entry, call.device, hold.guards
        hold.entry, self._outcome.reason = None, BEING_CHECKED  # in case the eager call raises
        if isinstance(step, TrainingPass):
            step.random_state = recording.generator_of(device).get_state()
        loose, draws, in_use = guards.loose_tensors(), _draws_in_python(), _memory_in_use(device)
        output, eager_time = payoff.timed(lambda: self._eager(False), device)
        if not (hold.is_model_unchanged() and guards.has_loose_tensors(loose)):
            self._graphs.note_change(failure := NotNow("it keeps state on the model"))
            self._outcome.reason, self._graphs.has_refused = str(failure), True
            return output
        try:
            with for_any_call(device):
                if draws != _draws_in_python():
                    raise NotNow("it draws random numbers in Python or NumPy")
                eager = result_of(output, self._kwargs)
                self._check(step, call, hold, eager, eager_time, _memory_in_use(device) - in_use)
            hold.entry = step
            return output
        except NotReplayable as failure:
            hold.fail(failure)
            self._outcome.reason, has_graph = str(failure), step.graph is not None
        if has_graph:
            del step
            hold.release()
            gc.collect()  # the failure's frames hold its memory in a cycle
        return output

    def _check(
        self, step: ForwardPass, call: Call, hold: Hold, eager: Flat, eager_time: payoff.Timing, nbytes: int
    ) -> None:
        if differentiable(eager.leaves) and not isinstance(step, TrainingPass):
            raise NotReplayable("its outputs need a gradient, though no input or weight does")
        if is_new := step.graph is None:
            payoff.require_host_bound(eager_time)
            shape = self._shape
            payoff.require_within_budget(call.device, max(nbytes, shape.nbytes), shape.previous)
            pool.require_room(call.device, _ROOM_FOR_CHECKS * nbytes)
            with _leaving_unchanged(self._model, hold):
                step.record(call, hold.guards, hold.workspace.memory)
            shape.nbytes = hold.workspace.nbytes + step.nbytes
            payoff.require_within_budget(call.device, shape.nbytes, shape.previous)
        replayed, replay_time = payoff.timed(lambda: step.trial(call), call.device)
        step.check(call, replayed, eager)
        # A graph's first replay is slower than the rest.
        if second_time := step.check_on_other_inputs(call) if is_new else replay_time:
            payoff.require_faster(second_time, eager_time)
            step.is_trusted = True


@contextlib.contextmanager
def _leaving_unchanged(model: nn.Module, hold: Hold) -> Iterator[None]:
    """Padding is tried on lengths that nobody asked for, and BigBird swaps its attention for good on a short text."""
    tables: list[Any] = [x for module in model.modules() for x in (vars(module), module._modules, module._buffers)]
    originals = [table.copy() for table in tables]
    try:
        yield
    finally:
        if not hold.is_model_unchanged():
            for table, original in zip(tables, originals, strict=True):
                table.update(original)
                for name in table.keys() - original.keys():
                    del table[name]
            raise NotReplayable("it changes itself on other inputs")


def _draws_in_python() -> object:
    """Differs after any draw from the global generators of Python and NumPy, which a graph would freeze."""
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and [x.tobytes() if hasattr(x, "tobytes") else x for x in numpy.random.get_state()]


def _memory_in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

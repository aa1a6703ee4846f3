"""Finds the graph for each step of one generate call: a trusted one, one that follows a precedent, or a new one.

It leases the static cache that the step runs on. A new step is not trusted until `run_and_verify` has passed it twice.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from fastpatch.compat import caches, generation, modeling, portable
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation import inputs as static_inputs
from fastpatch.generation.call_cache import CallCache
from fastpatch.generation.graphs import CacheWithSteps, DecodeGraphs, StepKey
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.generation.step_runs import FusionDiffers
from fastpatch.generation.turns import host_turn
from fastpatch.graphs import memory, payoff
from fastpatch.graphs.cache import CHANGED, KeepsState, ModelState
from fastpatch.graphs.capture import autocast_dtype, capture_context
from fastpatch.graphs.failures import BEING_CHECKED, NotNow, NotReplayable
from fastpatch.graphs.outcome import Outcome
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.ops.sparse.config import fewest_keys
from fastpatch.patching.programs.watchers import ProgramUse, programs
from fastpatch.sparse.rule import plans_of

_ROOM_FOR_A_CACHE = 2.25  # times its size: for itself, for a stock copy to verify it by or hand back, and for scratch
_STEPS_TO_RESET_BACKOFF = 64


class StepFinder:
    """So many neighbouring rows, `beams`, have the same encoder output."""

    def __init__(self, model: Model, graphs: DecodeGraphs, cache: CallCache, outcome: Outcome, beams: int) -> None:
        self._model, self._graphs, self._cache, self._outcome = model, graphs, cache, outcome
        self._device, self._beams, self.position_limits = model.device, beams, generation.position_limits(model)
        self.state: ModelState | None = None  # None has the next step look for it
        self._keys: dict[Step, StepKey] = {}  # of the leased steps that this call has used
        self._forms: set[Hashable] = set()  # whose precedents it has looked for, under this lease
        self._changing_key: StepKey | None = None  # of a step that has changed the model
        self.refusal: tuple[type[NotReplayable], str] | None = None  # why no later step of this call can be replayed
        self._is_encoder_checked = False
        self._padded_masks: frozenset[str] | None = None  # read at most once in a call
        self.has_new_step = False  # whether one has earned trust in this call

    def find(self, inputs: Inputs) -> Step:
        """The step for these inputs, on a leased cache. If it is trusted, it is loaded and ready to run."""
        key = self._key_for(inputs)
        step = self._recorded_step(key) or self._step_by_precedent(key, inputs) or self._new_step(key)
        if step.is_trusted:
            self._cache.load(step, inputs)
        return step

    def find_trusted(self, inputs: Inputs) -> Step | None:
        """Like `find`, but None in the place of a step that needs a real one for its checks."""
        key = self._key_for(inputs)
        if not ((step := self._recorded_step(key) or self._step_by_precedent(key, inputs)) and step.is_trusted):
            return None
        self._cache.load(step, inputs)
        return step

    def keeps(self, step: Step) -> bool:
        """False once the step has been dropped."""
        return step in self._keys

    def _key_for(self, inputs: Inputs) -> StepKey:
        if self.refusal:
            raise self.refusal[0](self.refusal[1])
        if (keyword := caches.keyword_in(inputs)) is None:
            raise NotReplayable("it keeps no cache")
        cache, width = inputs[keyword], static_inputs.width_of(self._model, inputs)
        if cache is self._cache.stock and self._cache.has_room(width):
            cache_layout, length = self._cache.static.layout, self._cache.static.length
        else:
            self._cache.unload(copies=True)
            cache_layout, length = self._cache_layout(inputs, cache, width), static_cache.length_of(cache)
        layout = static_inputs.layout_of(self._model, inputs, cache_layout, length)
        if (padding := self._other_padding(inputs)) is not None:
            layout = replace(layout, padded_masks=padding)
        return StepKey(cache_layout, layout, autocast_dtype(self._device))

    def _other_padding(self, inputs: Inputs) -> frozenset[str] | None:
        """The masks that hide something, if the user's code runs and they are not those of the state's first call.

        A graph always gives the layers a mask, but stock drops one that hides nothing. The user's code may tell the
        two apart, so a graph that was checked on one kind of call does not serve the other.
        """
        state, first = self.state, self._graphs.first_padding
        if state is None or (state in first and not state.runs_user_code):
            return None
        if self._padded_masks is None:
            self._padded_masks = static_inputs.padded_masks(self._model, inputs)
        return None if first.setdefault(state, self._padded_masks) == self._padded_masks else self._padded_masks

    def _cache_layout(self, inputs: Inputs, cache: caches.Cache, width: int) -> static_cache.CacheLayout:
        model, graphs = self._model, self._graphs
        try:
            # Not before the prompt has run, as that may change the model. Nor while steps that change it must wait.
            if self.state is None:
                graphs.state_changes.require_none(self._changing_key)
                self.state = graphs.find_state() or graphs.new_state(model, self._device)
            if graphs.sparse_from is None:
                graphs.sparse_from = min((fewest_keys(plan.config, 1) for plan in plans_of(model)), default=math.inf)
            pads_cross = static_inputs.can_pad_encoder(model, inputs)
            mask = inputs.get(static_inputs.ENCODER_MASK)
            if pads_cross and mask is not None and not self._is_encoder_checked and not mask.any(1).all():
                raise NotReplayable("a row of its encoder's mask hides every token")  # so the spare room would count
            self._is_encoder_checked = True
            layout = static_cache.layout_of(
                cache,
                new_tokens=width,
                position_limits=self.position_limits,
                pads_cross=pads_cross,
                sparse_from=graphs.sparse_from,
                beams=self._beams if graphs.shares_cross_keys and portable.implementation_of(model) != "eager" else 1,
            )
        except NotReplayable as failure:
            self.refusal = None if isinstance(failure, NotNow) else (type(failure), str(failure))
            raise
        if static_cache.length_of(cache) + width > layout.limit:
            raise NotNow("a draft ran across the end of a window")
        return layout

    def _recorded_step(self, key: StepKey) -> Step | None:
        """Leases a cache for this key, and looks among its steps."""
        if (state := self.state) is None or state.is_dropped:  # as when another thread has replaced a weight
            self._cache.unload(copies=True)
            self.state = None
            raise NotNow(CHANGED)
        self._graphs.state_changes.require_none(key)
        state.backoff.require_none(key)
        lease, cache_key = self._cache.lease, (key.cache, key.autocast)
        if not (lease and lease.state is state and lease.key == cache_key):
            self._cache.unload(copies=True)
            self.release()
            self._cache.lease = lease = self._graphs.lease(state, cache_key, self._device)
        if lease.entry and (step := lease.entry.steps.get(key.inputs)):
            self._keys[step] = key
            return step
        return None

    def _step_by_precedent(self, key: StepKey, inputs: Inputs) -> Step | None:
        """Records a step that differs from a trusted one only in its sizes. None if it needs all the checks."""
        assert self._cache.lease
        graphs, state = self._graphs, self._cache.lease.state
        self._forms.add(key.form)
        precedent = graphs.precedents_of(state).find(key.form)
        if precedent is None or precedent.fuses != graphs.fuses:
            return None

        def watch(call: Callable[[], Any]) -> None:
            if failure := graphs.watch(state, self._model, self._device, call, traces=True)[1]:
                raise failure

        self._cache.unload(copies=True)
        with graphs.budget.spending():
            step = self._new_step(key, precedent)
            try:
                with host_turn(self._device), without_garbage_collection(), capture_context(self._device):
                    self._cache.copy_in(inputs[key.inputs.cache_keyword], inputs)
                    step.follow_precedent(self._model, inputs, state, watch)
                    if not graphs.holds(state):
                        raise NotNow(CHANGED)
            except NotReplayable:
                del self._keys[step]
                graphs.precedents_of(state).withdraw(key.form)
                return None
        graphs.budget.recordings += 1
        self._cache.lease.entry.keep(key.inputs, step)
        self.has_new_step = True
        return step

    def _new_step(self, key: StepKey, precedent: Precedent | None = None) -> Step:
        assert self._cache.lease
        backoff = self._cache.lease.state.backoff
        backoff.require_none(key.cache)
        if any(other.inputs.width == key.inputs.width and not x.is_trusted for x, other in self._keys.items()):
            self._keys = {x: other for x, other in self._keys.items() if x.is_trusted}
            backoff.note(key.cache, changing := NotNow("its inputs change shape from step to step"))
            raise changing
        self._graphs.require_no_great_debt()
        try:
            with capture_context(self._device):
                if self._cache.lease.entry is None:
                    memory.make_room(self._device, _ROOM_FOR_A_CACHE * key.cache.nbytes)
                    self._cache.lease.entry = CacheWithSteps(key.cache, self._device)
                fuses = self._graphs.fuses  # Sparse attention's checks share its choices in Python, layer by layer.
                precedent = precedent or Precedent(fuses, repeats_layers=fuses and self._graphs.sparse_from == math.inf)
                step = Step(key.inputs, self._cache.static, precedent)
        except NotReplayable as failure:
            backoff.note(key, failure)
            raise
        self._keys[step] = key
        return step

    def run_and_verify(self, inputs: Inputs, step: Step, note: Callable[[NotReplayable], None]) -> Any:
        """Runs the step as stock does, checks the graph by that, and gives stock's output.

        If a check fails, it tells `note` why, and drops the step.
        """
        assert self._cache.lease
        graphs, state, keyword = self._graphs, self._cache.lease.state, step.inputs.layout.cache_keyword
        try:
            with capture_context(self._device):
                snapshot = caches.Snapshot(inputs[keyword])
        except NotReplayable as error:
            note(error)
            self.drop(step, error)
            return self._model(**inputs)
        run = functools.partial(payoff.timed, lambda: self._model(**inputs), self._device)
        with programs(ProgramUse.OFF):  # so that it runs the code that the graph will stand for
            (stock, eager_time), failure = graphs.watch(
                state, self._model, self._device, run, traces=step.graph is None
            )
        try:
            if failure:
                raise failure
            with graphs.budget.spending(), capture_context(self._device):
                self._verify(step, inputs, stock, snapshot)
        except NotReplayable as error:
            note(error)
            self.drop(step, error)
            return stock
        finally:
            del failure  # it would be in a cycle with this frame
        step.precedent.saving = max(sum(eager_time) - step.replay_seconds, 0)
        self._cache.lease.entry.keep(self._keys[step].inputs, step)
        self.has_new_step |= step.is_trusted
        if step.is_trusted:
            graphs.precedents_of(state).settle(self._keys[step].form, step.precedent if step.can_be_followed else None)
        return stock

    def _verify(self, step: Step, inputs: Inputs, stock: Any, snapshot: caches.Snapshot) -> None:
        """Leaves the static cache and the step's inputs as they were before the step."""
        assert self._cache.lease
        graphs, state, keyword = self._graphs, self._cache.lease.state, step.inputs.layout.cache_keyword
        if not modeling.is_output(stock) or stock.get(keyword) is not inputs[keyword]:
            raise NotReplayable("its steps replace the cache")
        before, is_new = snapshot.after_the_step(), step.graph is None
        self._cache.copy_in(before, inputs)
        step.verify(self._model, inputs | {keyword: before}, stock, state, checks_fusion=graphs.checks_fusion)
        if not graphs.holds(state):  # another thread has changed it
            raise NotNow(CHANGED)
        graphs.budget.recordings += is_new
        if graphs.fuses:
            graphs.fusion_failures = 0

    def drop(self, step: Step, failure: NotReplayable) -> None:
        assert self._cache.lease
        key, graphs = self._keys.pop(step), self._graphs
        self._cache.lease.entry.steps.pop(key.inputs, None)
        graphs.fusion_failures += isinstance(failure, FusionDiffers)
        graphs.shares_cross_keys &= isinstance(failure, NotNow) or not key.cache.shares_cross_keys
        if isinstance(failure, KeepsState):
            graphs.state_changes.note(key, failure)
            self.state, self._changing_key = None, key
        elif str(failure) != BEING_CHECKED:
            self._cache.lease.state.backoff.note(key, failure)

    def release(self) -> None:
        lease, keys = self._cache.lease, self._keys
        self._cache.lease, self._keys = None, {}
        if lease:
            while self._forms:
                self._graphs.precedents_of(lease.state).settle(self._forms.pop(), None)
            if self._outcome.steps >= _STEPS_TO_RESET_BACKOFF and not self._outcome.reason:
                for key in keys.values():
                    lease.state.backoff.reset(key)
            lease.release()

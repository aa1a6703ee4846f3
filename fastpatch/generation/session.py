"""The steps of one generate call: replayed where a trusted graph fits, and otherwise run as stock runs them.

At any moment the call's state is in one place. Either the stock cache holds it, or a leased static cache does and
the stock cache has views of that. `_load` moves it one way, and `_unload` the other, as it must before any eager step.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, generation, modeling, portable
from fastpatch.compat.generation import TABLE_OFFSET, Inputs, Model
from fastpatch.generation import inputs as static_inputs
from fastpatch.generation import obstacles
from fastpatch.generation.context import Generating, generating
from fastpatch.generation.graphs import CacheWithSteps, DecodeGraphs, StepKey
from fastpatch.generation.loops.transfer import Download
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.generation.step_runs import FusionDiffers
from fastpatch.generation.turns import host_turn
from fastpatch.graphs import memory, payoff
from fastpatch.graphs.cache import CHANGED, GraphLease, KeepsState, ModelState
from fastpatch.graphs.capture import ConditionFailed, autocast_dtype, capture_context
from fastpatch.graphs.failures import BEING_CHECKED, NotNow, NotReplayable, OwnCode, explained
from fastpatch.graphs.outcome import Outcome
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.ops.sparse.config import fewest_keys
from fastpatch.patching.programs.watchers import ProgramUse, programs
from fastpatch.sparse.rule import plans_of

_ROOM_FOR_A_CACHE = 2.25  # times its size: for itself, for a stock copy to verify it by or hand back, and for scratch
_STEPS_TO_RESET_BACKOFF, _STEPS_BETWEEN_TRIMS = 64, 32


class Session:
    """So many neighbouring rows, `beams`, have the same encoder output."""

    def __init__(self, model: Model, graphs: DecodeGraphs, outcome: Outcome, *, beams: int = 1) -> None:
        self._model, self._graphs, self._outcome, self._device = model, graphs, outcome, model.device
        self._names, self.position_limits = generation.names_of(model), generation.position_limits(model)
        self._beams = beams
        self._state: ModelState | None = None
        self._lease: GraphLease | None = None
        self._stock_cache: Any = None  # set while the leased cache holds its state; it then has views of that
        self._loaded: dict[int, Step] = {}  # by width, the steps that hold this call's inputs
        self._keys: dict[Step, StepKey] = {}  # of the leased steps that this call has used
        self._forms: set[Hashable] = set()  # whose precedents it has looked for, under this lease
        self._changing_key: StepKey | None = None  # of a step that has changed the model
        self._refusal: tuple[type[NotReplayable], str] | None = None  # why no later step of this call can be replayed
        self._backbone: Session | None = None  # set once the model's own code has been seen to need running
        self._is_encoder_checked, self._eager_steps = False, 0
        self._first_length: int | None = None  # of the cache: up to here, the beams of an input are alike
        self._first_positions: Download | None = None
        self._padded_masks: frozenset[str] | None = None  # read at most once in a call
        self._ready: Step | None = None  # that was replayed last, or prepared
        self.has_new_step = False  # whether one has earned trust in this call

    @property
    def _cache(self) -> static_cache.StaticCache:
        assert self._lease
        return self._lease.entry.cache

    @property
    def has_recorded(self) -> bool:
        """Whether the model has had a graph, so that a step may be ready without running as stock first."""
        return self._graphs.budget.recordings > 0

    @property
    def is_known_causal(self) -> bool:
        """Whether, in the model's present state, a step's tokens have been shown not to see later ones."""
        return self._state in self._graphs.causal_states

    def note_causal(self) -> None:
        if self._state:
            self._graphs.causal_states.add(self._state)

    def advance(self, tokens: Tensor) -> Tensor | None:
        """Replays a step whose other inputs follow from the cache's length. None if `forward` must run it."""
        step = self._loaded.get(tokens.shape[1])
        if step is None or not self._has_room(tokens.shape[1]):
            return None
        step.inputs.tensors[self._names.tokens].copy_(tokens)
        return self._replay(step)

    def prepare(self, inputs: Inputs) -> None:
        """Loads a trusted step for these inputs, if one is there or has a precedent, for `advance` to run."""
        with contextlib.suppress(NotReplayable), explained():
            key = self._key_for(inputs)
            if (step := self._recorded_step(key) or self._step_by_precedent(key, inputs)) and step.is_trusted:
                self._load(step, inputs)
                self._ready = step

    def forward(self, inputs: Inputs) -> Any:
        """What the model returns for these inputs, of which a replay gives the logits and the cache."""
        step = None
        try:
            with explained():
                step = self._find(inputs)
        except NotReplayable as failure:
            self._note(failure)
        if step and step.is_trusted and (logits := self._replay(step)) is not None:
            return self._output(step, logits, inputs)
        self._unload(copies=True)
        if step and not step.is_trusted:
            with host_turn(self._device), without_garbage_collection():
                output = self._forward_and_verify(inputs, step)
            if step not in self._keys:  # it failed, and the failure's frames hold its memory in a cycle
                had_graph = step.has_begun_recording
                del step
                self._release()
                if had_graph:
                    gc.collect()
            return output
        self._release()
        return self._forward_eagerly(inputs)

    def _output(self, step: Step, logits: Tensor, inputs: Inputs) -> Any:
        keyword = step.inputs.layout.cache_keyword
        return step.precedent.output_class(**{step.precedent.output_name: logits, keyword: inputs[keyword]})

    def _forward_eagerly(self, inputs: Inputs) -> Any:
        self._eager_steps += 1
        if self._eager_steps % _STEPS_BETWEEN_TRIMS == 1:
            memory.trim(self._device)
        start, inner = payoff.clock(), self._backbone
        budget = self._graphs.budget
        with generating(Generating(budget, inner._model, inner._forward_for_a_head) if inner else Generating(budget)):
            output = self._model(**inputs)
        self._graphs.eager_seconds += payoff.clock() - start
        return output

    def _forward_for_a_head(self, inputs: Inputs) -> Any:
        """A backbone's step for code that runs as written, and so may keep or edit all that it is handed."""
        with generating(Generating(self._graphs.budget)):
            self.notice_changes()
            output = self.forward(inputs)
        if self._stock_cache is not None:
            self._unload(copies=True)
            name = generation.result_name(output)
            output[name] = output[name].clone()
        return output

    def _note(self, failure: NotReplayable) -> None:
        """Takes the reason for the report, and gives the backbone its turn if the user's code may be the cause."""
        self._outcome.reason = str(failure)
        may_be_own = isinstance(failure, OwnCode) or (self._state is not None and self._state.runs_user_code)
        if may_be_own and not self._backbone and (backbone := generation.backbone_of(self._model)):
            with contextlib.suppress(NotReplayable):
                obstacles.check_model(backbone, self._device)  # or its hooks would be called twice
                self._backbone = Session(backbone, self._graphs.of_backbone, self._outcome)

    def has_model_changed(self) -> bool:
        """Whether the model has left the state that this call's graphs are for, as a callback may have it do."""
        return self._state is not None and not self._graphs.holds(self._state)

    def notice_changes(self) -> None:
        """If the model has changed, has the next step look for the graphs of its new state."""
        if self.has_model_changed():
            self._unload(copies=True)
            self._release()
            self._state = None

    def weight_versions(self) -> int:
        """Grows with each change of a weight in place."""
        return sum(x._version for x in self._state.guards.tensors() if not x.is_inference()) if self._state else 0

    def can_run_ahead(self, *, must_undo: bool) -> bool:
        """Whether the next step can be replayed, with no harm done if it is not wanted."""
        step = self._ready
        if step is None or step.graph is None or step.graph.has_conditions or step.changes_model:
            return False
        positions = self._cache.length, self._cache.length + self._highest_position
        # A step that stock would never run may look past the end of a table of positions.
        is_near_an_end = any(0 <= size - at <= TABLE_OFFSET for size in step.graph.table_sizes for at in positions)
        return self._has_room(1) and not is_near_an_end and (self._cache.can_roll_back or not must_undo)

    def discard(self) -> None:
        """Forgets a step that ran ahead."""
        self._outcome.steps -= 1
        self.roll_back(1)

    def roll_back(self, count: int) -> bool:
        """Forgets the last tokens. Returns False if the stock cache holds the state."""
        if self._stock_cache is not None and count:
            self._cache.set_length(self._cache.length - count)
        return self._stock_cache is not None

    def reorder(self, rows: Tensor) -> bool:
        """Returns False if the stock cache holds the state."""
        if self._stock_cache is not None:
            self._cache.reorder(rows.to(self._device), self._first_length or 0)
        return self._stock_cache is not None

    def show_cache(self) -> None:
        """Brings the stock cache's views up to date."""
        if self._stock_cache is not None:
            self._cache.export(self._stock_cache, copies=False)

    def hand_back_cache(self) -> None:
        """Gives the stock cache tensors of its own, which the user may then change in any way."""
        self._unload(copies=True)
        self._first_length = 0

    def close(self, *, keeps_cache: bool) -> None:
        try:
            self._unload(copies=keeps_cache)
        finally:
            self._release()
            if self._backbone:
                self._backbone.close(keeps_cache=keeps_cache)

    def note_prompt(self, model_kwargs: Inputs) -> None:
        """Takes the arguments for the first step."""
        keyword, positions = caches.keyword_in(model_kwargs), model_kwargs.get(self._names.positions)
        if keyword and not caches.oddity(cache := model_kwargs[keyword]):
            self._first_length = static_cache.length_of(cache)
            if isinstance(positions, Tensor) and positions.numel():
                self._first_positions = Download(positions.device)  # the GPU is still busy with the prompt
                self._first_positions.start(positions[..., -1].flatten())

    @functools.cached_property
    def _highest_position(self) -> int:
        """The largest position id of the first step, minus the cache's length at that step."""
        return max(self._first_positions.wait()) - (self._first_length or 0) if self._first_positions else 0

    def _has_room(self, width: int) -> bool:
        return self._cache.length + width <= self._cache.layout.limit and width <= self._cache.layout.widest

    def _replay(self, step: Step, *, repeats_stock: bool = False) -> Tensor | None:
        self._cache.make_room(step.inputs.layout.width)
        try:
            logits = step.run(repeats_stock=repeats_stock)
        except ConditionFailed as failure:
            self._unload(copies=True)
            self._drop(step, failure)
            self._state = None  # the other branch may change the model
            return None
        if not repeats_stock:
            self._outcome.steps += 1
            self._graphs.budget.saved += step.precedent.saving
            self._ready = step
        return logits

    def _find(self, inputs: Inputs) -> Step:
        """The step for these inputs, on a leased cache. If it is trusted, it is loaded and ready to run."""
        key = self._key_for(inputs)
        step = self._recorded_step(key) or self._step_by_precedent(key, inputs) or self._new_step(key)
        if step.is_trusted:
            self._load(step, inputs)
        return step

    def _load(self, step: Step, inputs: Inputs) -> None:
        layout = step.inputs.layout
        if self._stock_cache is None:
            cache = inputs[layout.cache_keyword]
            self._cache.load(cache, inputs.get(self._names.mask))
            self._cache.export(cache, copies=False)  # which frees the stock tensors
            self._stock_cache = cache
        step.inputs.load(inputs, self._cache.length, is_new_call=self._loaded.get(layout.width) is not step)
        self._loaded[layout.width] = step

    def _key_for(self, inputs: Inputs) -> StepKey:
        if self._refusal:
            raise self._refusal[0](self._refusal[1])
        if (keyword := caches.keyword_in(inputs)) is None:
            raise NotReplayable("it keeps no cache")
        cache, width = inputs[keyword], static_inputs.width_of(self._model, inputs)
        if cache is self._stock_cache and self._has_room(width):
            cache_layout, length = self._cache.layout, self._cache.length
        else:
            self._unload(copies=True)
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
        state, first = self._state, self._graphs.first_padding
        if state is None or (state in first and not state.runs_user_code):
            return None
        if self._padded_masks is None:
            self._padded_masks = static_inputs.padded_masks(self._model, inputs)
        return None if first.setdefault(state, self._padded_masks) == self._padded_masks else self._padded_masks

    def _cache_layout(self, inputs: Inputs, cache: caches.Cache, width: int) -> static_cache.CacheLayout:
        model, graphs = self._model, self._graphs
        try:
            # Not before the prompt has run, as that may change the model. Nor while steps that change it must wait.
            if self._state is None:
                graphs.state_changes.require_none(self._changing_key)
                self._state = graphs.find_state() or graphs.new_state(model, self._device)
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
            self._refusal = None if isinstance(failure, NotNow) else (type(failure), str(failure))
            raise
        if static_cache.length_of(cache) + width > layout.limit:
            raise NotNow("a draft ran across the end of a window")
        return layout

    def _recorded_step(self, key: StepKey) -> Step | None:
        """Leases a cache for this key, and looks among its steps."""
        if (state := self._state) is None or state.is_dropped:  # as when another thread has replaced a weight
            self._unload(copies=True)
            self._state = None
            raise NotNow(CHANGED)
        self._graphs.state_changes.require_none(key)
        state.backoff.require_none(key)
        if not (self._lease and self._lease.state is state and self._lease.key == (key.cache, key.autocast)):
            self._unload(copies=True)
            self._release()
            self._lease = self._graphs.lease(state, (key.cache, key.autocast), self._device)
        if self._lease.entry and (step := self._lease.entry.steps.get(key.inputs)):
            self._keys[step] = key
            return step
        return None

    def _step_by_precedent(self, key: StepKey, inputs: Inputs) -> Step | None:
        """Records a step that differs from a trusted one only in its sizes. None if it needs all the checks."""
        assert self._lease
        graphs, state = self._graphs, self._lease.state
        self._forms.add(key.form)
        precedent = graphs.precedents_of(state).find(key.form)
        if precedent is None or precedent.fuses != graphs.fuses:
            return None

        def watch(call: Callable[[], Any]) -> None:
            if failure := graphs.watch(state, self._model, self._device, call, traces=True)[1]:
                raise failure

        self._unload(copies=True)
        with graphs.budget.spending():
            step = self._new_step(key, precedent)
            try:
                with host_turn(self._device), without_garbage_collection(), capture_context(self._device):
                    self._cache.load(inputs[key.inputs.cache_keyword], inputs.get(self._names.mask))
                    step.follow_precedent(self._model, inputs, state, watch)
                    if not graphs.holds(state):
                        raise NotNow(CHANGED)
            except NotReplayable:
                del self._keys[step]
                graphs.precedents_of(state).withdraw(key.form)
                return None
        graphs.budget.recordings += 1
        self._lease.entry.keep(key.inputs, step)
        self.has_new_step = True
        return step

    def _new_step(self, key: StepKey, precedent: Precedent | None = None) -> Step:
        assert self._lease
        backoff = self._lease.state.backoff
        backoff.require_none(key.cache)
        if any(other.inputs.width == key.inputs.width and not x.is_trusted for x, other in self._keys.items()):
            self._keys = {x: other for x, other in self._keys.items() if x.is_trusted}
            backoff.note(key.cache, changing := NotNow("its inputs change shape from step to step"))
            raise changing
        self._graphs.require_no_great_debt()
        try:
            with capture_context(self._device):
                if self._lease.entry is None:
                    memory.make_room(self._device, _ROOM_FOR_A_CACHE * key.cache.nbytes)
                    self._lease.entry = CacheWithSteps(key.cache, self._device)
                fuses = self._graphs.fuses  # Sparse attention's checks share its choices in Python, layer by layer.
                precedent = precedent or Precedent(fuses, repeats_layers=fuses and self._graphs.sparse_from == math.inf)
                step = Step(key.inputs, self._cache, precedent)
        except NotReplayable as failure:
            backoff.note(key, failure)
            raise
        self._keys[step] = key
        return step

    def _forward_and_verify(self, inputs: Inputs, step: Step) -> Any:
        """Runs the step as stock does, and checks the graph by that.

        If the graph passes, its result is the one returned, so that a call gives the same bits as its repetitions.
        """
        assert self._lease
        graphs, state, keyword = self._graphs, self._lease.state, step.inputs.layout.cache_keyword
        try:
            with capture_context(self._device):
                snapshot = caches.Snapshot(inputs[keyword])
        except NotReplayable as error:
            self._drop(step, error)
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
            self._drop(step, error)
            return stock
        finally:
            del failure  # it would be in a cycle with this frame
        step.precedent.saving = max(sum(eager_time) - step.replay_seconds, 0)
        self._lease.entry.keep(self._keys[step].inputs, step)
        self.has_new_step |= step.is_trusted
        if step.is_trusted:
            graphs.precedents_of(state).settle(self._keys[step].form, step.precedent if step.can_be_followed else None)
        self._stock_cache = inputs[keyword]
        self._loaded = {step.inputs.layout.width: step} if step.is_trusted else {}
        if (logits := self._replay(step, repeats_stock=True)) is None:
            return self._forward_eagerly(inputs)
        self.show_cache()  # which frees the stock tensors
        return self._output(step, logits, inputs)

    def _verify(self, step: Step, inputs: Inputs, stock: Any, snapshot: caches.Snapshot) -> None:
        """Leaves the static cache and the step's inputs as they were before the step."""
        assert self._lease
        graphs, state, keyword = self._graphs, self._lease.state, step.inputs.layout.cache_keyword
        if not modeling.is_output(stock) or stock.get(keyword) is not inputs[keyword]:
            raise NotReplayable("its steps replace the cache")
        before, is_new = snapshot.after_the_step(), step.graph is None
        self._cache.load(before, inputs.get(self._names.mask))
        step.verify(self._model, inputs | {keyword: before}, stock, state, checks_fusion=graphs.checks_fusion)
        if not graphs.holds(state):  # another thread has changed it
            raise NotNow(CHANGED)
        graphs.budget.recordings += is_new
        if graphs.fuses:
            graphs.fusion_failures = 0

    def _drop(self, step: Step, failure: NotReplayable) -> None:
        assert self._lease
        key, graphs = self._keys.pop(step), self._graphs
        self._note(failure)
        self._lease.entry.steps.pop(key.inputs, None)
        graphs.fusion_failures += isinstance(failure, FusionDiffers)
        graphs.shares_cross_keys &= isinstance(failure, NotNow) or not key.cache.shares_cross_keys
        if isinstance(failure, KeepsState):
            graphs.state_changes.note(key, failure)
            self._state, self._changing_key = None, key
        elif str(failure) != BEING_CHECKED:
            self._lease.state.backoff.note(key, failure)

    def _unload(self, *, copies: bool) -> None:
        """Hands the state back to the stock cache, or leaves it views that nobody will read."""
        if self._stock_cache is not None and copies:
            try:
                self._cache.export(self._stock_cache, copies=True)
            except torch.OutOfMemoryError:
                memory.evict(self._device)
                self._cache.export(self._stock_cache, copies=True)
        self._stock_cache, self._loaded, self._ready = None, {}, None

    def _release(self) -> None:
        lease, keys = self._lease, self._keys
        self._lease, self._keys = None, {}
        if lease:
            while self._forms:
                self._graphs.precedents_of(lease.state).settle(self._forms.pop(), None)
            if self._outcome.steps >= _STEPS_TO_RESET_BACKOFF and not self._outcome.reason:
                for key in keys.values():
                    lease.state.backoff.reset(key)
            lease.release()

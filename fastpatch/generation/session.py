"""The steps of one generate call: replayed where a trusted graph fits, and otherwise run as stock runs them."""

import contextlib
import functools
import gc
from typing import Any

from torch import Tensor

from fastpatch.compat import caches, generation
from fastpatch.compat.generation import TABLE_OFFSET, Inputs, Model
from fastpatch.generation import obstacles
from fastpatch.generation.call_cache import CallCache
from fastpatch.generation.context import Generating, generating
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.loops.transfer import Download
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.generation.step_finder import StepFinder
from fastpatch.generation.turns import host_turn
from fastpatch.graphs import memory, payoff
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.capture import ConditionFailed
from fastpatch.graphs.failures import NotReplayable, OwnCode, explained
from fastpatch.graphs.outcome import Outcome
from fastpatch.ops.core.garbage import without_garbage_collection

_STEPS_BETWEEN_TRIMS = 32


class Session:
    """So many neighbouring rows, `beams`, have the same encoder output."""

    def __init__(self, model: Model, graphs: DecodeGraphs, outcome: Outcome, *, beams: int = 1) -> None:
        self._model, self._graphs, self._outcome, self._device = model, graphs, outcome, model.device
        self._names = generation.names_of(model)
        self._cache = CallCache(self._device, self._names.mask)
        self._finder = StepFinder(model, graphs, self._cache, outcome, beams)
        self.position_limits = self._finder.position_limits
        self._backbone: Session | None = None  # set once the model's own code has been seen to need running
        self._eager_steps = 0
        self._first_length: int | None = None  # of the cache: up to here, the beams of an input are alike
        self._first_positions: Download | None = None

    @property
    def _state(self) -> ModelState | None:
        return self._finder.state

    @property
    def has_new_step(self) -> bool:
        """Whether a step has earned trust in this call."""
        return self._finder.has_new_step

    @property
    def has_recorded(self) -> bool:
        """Whether the model has had a graph, so that a step may be ready without running as stock first."""
        return self._graphs.budget.recordings > 0

    @property
    def is_known_causal(self) -> bool:
        """Whether, in the model's present state, a step's tokens have been shown not to see later ones."""
        return self._state in self._graphs.causal_states

    def refuse(self, reason: str) -> None:
        """Has all its steps run eagerly."""
        self._finder.refusal = NotReplayable, reason

    def note_causal(self) -> None:
        if self._state:
            self._graphs.causal_states.add(self._state)

    def advance(self, tokens: Tensor) -> dict[str, Any] | None:
        """Replays a step whose other inputs follow from the cache's length. None if `forward` must run it."""
        step = self._cache.loaded_steps.get(tokens.shape[1])
        if step is None or not self._cache.has_room(tokens.shape[1]):
            return None
        step.inputs.tensors[self._names.tokens].copy_(tokens)
        return self._replay(step)

    def prepare(self, inputs: Inputs) -> None:
        """Loads a trusted step for these inputs, if one is there or has a precedent, for `advance` to run."""
        with contextlib.suppress(NotReplayable), explained():
            if step := self._finder.find_trusted(inputs):
                self._cache.ready_step = step

    def forward(self, inputs: Inputs) -> Any:
        """What the model returns for these inputs, of which a replay gives the logits and the cache."""
        step = None
        try:
            with explained():
                step = self._finder.find(inputs)
        except NotReplayable as failure:
            self._note(failure)
        if step and step.is_trusted and (fields := self._replay(step)) is not None:
            return self._output(step, fields, inputs)
        self._cache.unload(copies=True)
        if step and not step.is_trusted:
            with host_turn(self._device), without_garbage_collection():
                output = self._forward_and_verify(inputs, step)
            if not self._finder.keeps(step):  # it failed, and the failure's frames hold its memory in a cycle
                had_graph = step.has_begun_recording
                del step
                self._finder.release()
                if had_graph:
                    gc.collect()
            return output
        self._finder.release()
        return self._forward_eagerly(inputs)

    def _forward_and_verify(self, inputs: Inputs, step: Step) -> Any:
        """If the graph passes, its result is returned, so that a call gives the same bits as its repetitions."""
        stock = self._finder.run_and_verify(inputs, step, self._note)
        if not self._finder.keeps(step):
            return stock
        self._cache.adopt(step, inputs)
        if (fields := self._replay(step, repeats_stock=True)) is None:
            return self._forward_eagerly(inputs)
        self._cache.show()  # which frees the stock tensors
        return self._output(step, fields, inputs)

    def _output(self, step: Step, fields: dict[str, Any], inputs: Inputs) -> Any:
        keyword = step.inputs.layout.cache_keyword
        return step.precedent.outputs.cls(**fields, **{keyword: inputs[keyword]})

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
        if self._cache.is_loaded:
            self._cache.unload(copies=True)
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
            self._cache.unload(copies=True)
            self._finder.release()
            self._finder.state = None

    def weight_versions(self) -> int:
        """Grows with each change of a weight in place."""
        return self._state.weight_versions() if self._state else 0

    def can_run_ahead(self, *, must_undo: bool) -> bool:
        """Whether the next step can be replayed, with no harm done if it is not wanted."""
        step = self._cache.ready_step
        if step is None or step.graph is None or step.graph.has_conditions or step.changes_model:
            return False
        positions = self._cache.static.length, self._cache.static.length + self._highest_position
        # A step that stock would never run may look past the end of a table of positions.
        is_near_an_end = any(0 <= size - at <= TABLE_OFFSET for size in step.graph.table_sizes for at in positions)
        return self._cache.has_room(1) and not is_near_an_end and (self._cache.static.can_roll_back or not must_undo)

    def discard(self) -> None:
        """Forgets a step that ran ahead."""
        self._outcome.steps -= 1
        self.roll_back(1)

    def roll_back(self, count: int) -> bool:
        """Forgets the last tokens. Returns False if the stock cache holds the state."""
        if self._cache.is_loaded and count:
            self._cache.static.set_length(self._cache.static.length - count)
        return self._cache.is_loaded

    def reorder(self, rows: Tensor) -> bool:
        """Returns False if the stock cache holds the state."""
        if self._cache.is_loaded:
            self._cache.static.reorder(rows.to(self._device), self._first_length or 0)
        return self._cache.is_loaded

    def show_cache(self) -> None:
        """Brings the stock cache's views up to date."""
        self._cache.show()

    def hand_back_cache(self) -> None:
        """Gives the stock cache tensors of its own, which the user may then change in any way."""
        self._cache.unload(copies=True)
        self._first_length = 0

    def close(self, *, keeps_cache: bool) -> None:
        try:
            self._cache.unload(copies=keeps_cache)
        finally:
            self._finder.release()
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

    def _replay(self, step: Step, *, repeats_stock: bool = False) -> dict[str, Any] | None:
        self._cache.static.make_room(step.inputs.layout.width)
        try:
            fields = step.run(repeats_stock=repeats_stock)
        except ConditionFailed as failure:
            self._cache.unload(copies=True)
            self._note(failure)
            self._finder.drop(step, failure)
            self._finder.state = None  # the other branch may change the model
            return None
        if not repeats_stock:
            self._outcome.steps += 1
            self._graphs.budget.saved += step.precedent.saving
            self._cache.ready_step = step
        return fields

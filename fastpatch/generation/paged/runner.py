"""Runs steps on any rows in pages. It finds the model's state, and leases or records a step that is large enough."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.compat.generation import Model
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.paged.adapters import live_dropouts
from fastpatch.generation.paged.forms import CallForm
from fastpatch.generation.paged.rows import Row
from fastpatch.generation.paged.step import PagedStep
from fastpatch.generation.paged.view import Size
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.turns import host_turn
from fastpatch.graphs.cache import CHANGED, GraphLease, ModelState
from fastpatch.graphs.capture import capture_context
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.ops.attention.pages import PageLayout
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.patching import limits
from fastpatch.sparse.rule import plans_of

_FEWEST_ROWS, _ROWS_AT_A_TIME = 2, 128
_SMALLEST_CAPACITY, _CAPACITY_GROWTH = 2048, 4  # Only the mask takes memory and time for unused slots.
STEPS_BEFORE_SHRINKING = 32  # A smaller step costs a recording, so the rows must have stayed few for a while.


def _size_for(rows: int, reach: int, limit: int) -> Size:
    capacity = _SMALLEST_CAPACITY
    while capacity < reach:
        capacity *= _CAPACITY_GROWTH
    count = min(1 << (rows - 1).bit_length(), -(-rows // _ROWS_AT_A_TIME) * _ROWS_AT_A_TIME)
    return Size(max(count, _FEWEST_ROWS), min(capacity, limit))


class Demand(NamedTuple):
    """What a step's size goes by, beside its rows."""

    expected_rows: int = 0  # that may soon come, so that one recording serves them all
    is_shared: bool = False  # If not, the size must follow from the call alone, as another may round otherwise.


class PagedSteps:
    """What a runner leases: the steps of one form, by their sizes."""

    def __init__(self) -> None:
        self.steps: dict[Size, PagedStep] = {}

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps.values())


class StepRunner:
    """For one thread at a time. Its methods raise NotReplayable if the rows must leave their pages."""

    def __init__(self, model: Model, graphs: DecodeGraphs, form: CallForm) -> None:
        self._model, self._graphs, self._form, self._device = model, graphs, form, model.device
        self._refusal_key = "pages", form.cache_keyword, form.settings, form.windows, form.autocast, form.names_adapters
        self.state: ModelState | None = None
        self._lease: GraphLease | None = None
        self._size: Size | None = None  # of the last step
        self._oversized_steps = 0  # in a row

    def find_state(self) -> ModelState:
        """Takes the model as it is now. Its Python must be free to run on other rows, and in another thread."""
        graphs, model = self._graphs, self._model
        with explained():
            state = graphs.find_state() or graphs.new_state(model, self._device)
            if state not in graphs.obstacles_to_pages:
                graphs.obstacles_to_pages[state] = self._obstacle(state)
        if state is not self.state:
            self.close()
            self.state = state
        if obstacle := graphs.obstacles_to_pages[state]:
            raise NotReplayable(obstacle)
        return state

    def _obstacle(self, state: ModelState) -> str | None:
        model = self._model
        if state.guards.reaches_user_code:
            return "it runs code of your own"
        if set(filter(modeling.may_draw, model.modules())) - live_dropouts(model):
            return "it draws random numbers"
        if plans_of(model) or not all(limits.allows(module, "attention") for module in model.modules()):
            return "its attention is sparse, or has been left to stock"
        return None

    def require_pages(self) -> None:
        """Finds the state, and raises if no step on pages is to be had in it."""
        self.find_state().backoff.require_none(self._refusal_key)
        if not (self._graphs.fuses and self._graphs.checks_fusion):
            raise NotReplayable("its steps do not run on our decode kernels")

    def notice_changes(self) -> None:
        """After code of the user's, which may have changed the model."""
        if not (self.state and self._graphs.holds(self.state)):
            self.require_pages()

    def refuse(self, failure: NotReplayable) -> None:
        """Spares later calls the attempt."""
        if self.state:
            self.state.backoff.note(self._refusal_key, failure)

    def run(self, layout: PageLayout, rows: Sequence[Row], tokens: Tensor, demand: Demand) -> Tensor:
        """[rows, vocabulary] logits, which last until the next run."""
        step = self.step_for(layout, len(rows), max([row.reach for row in rows]), demand)
        self._graphs.budget.saved += step.precedent.saving
        return step.run_on(rows, tokens)

    def step_for(self, layout: PageLayout, rows: int, reach: int, demand: Demand) -> PagedStep:
        """For so many rows, of which the longest has this `reach`."""
        if self.state is None or self.state.is_dropped:
            self.require_pages()
        assert self.state
        key, state = (self._refusal_key, layout), self.state
        if not (self._lease and self._lease.key == key):
            self.close()
            self.state, self._lease = state, self._graphs.lease(state, key, self._device)
            self._lease.entry = self._lease.entry or PagedSteps()
        steps, least, last = self._lease.entry.steps, _size_for(rows, reach, self._form.limit), self._size
        if demand.is_shared:
            last = min((size for size in steps if size.holds(least)), default=None)
        if last is None or not last.holds(least):
            size, self._oversized_steps = _size_for(max(rows, demand.expected_rows), reach, self._form.limit), 0
        else:
            size, self._oversized_steps = last, 0 if last == least else self._oversized_steps + 1
        if self._oversized_steps > STEPS_BEFORE_SHRINKING:
            self._oversized_steps = 0
            with contextlib.suppress(NotReplayable):
                steps[least] = steps.get(least) or self._record(layout, least)
                size = least
        if size not in steps:
            try:
                steps[size] = self._record(layout, size)
            except NotReplayable as failure:
                self.refuse(failure)
                raise
        self._size = size
        return steps[size]

    def _record(self, layout: PageLayout, size: Size) -> PagedStep:
        assert self.state and self._lease
        model, graphs, state, key = self._model, self._graphs, self.state, self._lease.key

        def watch(call: Callable[[], Any]) -> Any:
            result, failure = graphs.watch(state, model, self._device, call, traces=True)
            if failure:
                raise failure
            return result

        graphs.require_no_great_debt()
        precedents = graphs.precedents_of(state)
        found, trusted = precedents.find(key), None
        try:
            turn = host_turn(self._device)
            with graphs.budget.spending(), turn, without_garbage_collection(), capture_context(self._device):
                step = PagedStep(self._form, layout, size, found or Precedent(fuses=True, repeats_layers=True), model)
                step.record(model, self._form, state, watch, is_first=found is None)
                if not graphs.holds(state):
                    raise NotNow(CHANGED)
            trusted = step.precedent
        finally:
            precedents.settle(key, trusted)
        graphs.budget.recordings += 1
        return step

    def close(self) -> None:
        """Gives its steps back. It may be used again, and then starts afresh."""
        lease, self._lease, self.state, self._size, self._oversized_steps = self._lease, None, None, None, 0
        if lease:
            lease.release()

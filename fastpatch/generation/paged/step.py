"""One decode step on pages, at one size. It passes the checks of any step on made-up rows, and three of its own.

- The model must give stock's very logits when its cache is padded on the left to the capacity.
- Nothing but a mask may depend on the length of that cache.
- A row's logits must not depend on the other rows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.paged.adapters import StepAdapters, live_dropouts
from fastpatch.generation.paged.forms import TOKENS, CallForm
from fastpatch.generation.paged.rows import Row
from fastpatch.generation.paged.samples import Sample, made_up
from fastpatch.generation.paged.view import PaddedCache, PagedCache, PagedInputs, Size
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.step import STEPS_TO_VERIFY, Step
from fastpatch.generation.step_runs import StepRuns
from fastpatch.graphs import closeness, payoff
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.failures import NotReplayable
from fastpatch.graphs.layers import EqualLayers
from fastpatch.ops.attention.pages import PageLayout
from fastpatch.patching.programs.watchers import ProgramUse, programs

_SAMPLE_TOKENS = 7
Watch = Callable[[Callable[[], Any]], Any]  # makes a call, guards the code that runs, and gives the result


class _PagedRuns(StepRuns):
    def __init__(self, model: Model, form: CallForm, inputs: Inputs, step: "PagedStep") -> None:
        super().__init__(model, inputs, step.inputs, step.cache, step.precedent)
        self._model, self._form, self._step = model, form, step

    def compare_static_cache(self) -> None:
        """Only our attention reads pages, so stock's operators get real padding. One row outgrows every window."""
        model, form, paged = self._model, self._form, self._step.cache
        capacity = paged.size.capacity
        longest = min(max([_SAMPLE_TOKENS, *(x + 1 for x in form.windows if x and x < capacity)]), capacity - 1)
        sample = made_up(model, form, paged.page_layout, [longest, min(2, longest)])
        cache = PaddedCache(paged.page_layout, Size(2, capacity), model.device)
        cache.point_at(sample.rows)
        (static := PagedInputs(form, cache)).load(sample.inputs, 0, is_new_call=True)
        runs = StepRuns(model, sample.inputs, static, cache, self._step.precedent)
        runs.skips = self.skips
        runs.compare_static_cache()


class PagedStep(Step):
    """It keeps neither the model nor a call's form, so each method that runs the model takes those."""

    def __init__(self, form: CallForm, layout: PageLayout, size: Size, precedent: Precedent, model: Model) -> None:
        self.cache = PagedCache(layout, size, model.device)
        inputs = PagedInputs(form, self.cache)
        super().__init__(inputs.layout, self.cache, precedent)
        self.inputs = inputs
        has_adapters = form.names_adapters or live_dropouts(model)
        self._adapters = StepAdapters(model, size.rows, are_named=form.names_adapters) if has_adapters else None
        self._form: CallForm | None = None  # while it is being recorded

    def run_on(self, rows: Sequence[Row], tokens: Tensor) -> Tensor:
        """Stores [rows, 1] tokens behind the rows' last ones. The logits last until the next run."""
        self.cache.point_at(rows)
        if self._adapters:
            self._adapters.choose(rows)
            self._adapters.draw()
        self.inputs.tensors[TOKENS][: len(rows)].copy_(tokens)
        return self.run()["logits"][: len(rows), -1]

    def record(self, model: Model, form: CallForm, state: ModelState, watch: Watch, *, is_first: bool) -> None:
        """Raises NotReplayable unless it ends up trusted. Only the first step of a precedent gets all the checks."""
        self._form = form
        try:
            if adapters := self._adapters:
                if is_first:
                    watch(functools.partial(adapters.probe, model, self.cache.page_layout.dtype))
                # The layers of an earlier twin had the choices and the seeds of another step.
                model, self.precedent.layers = adapters.twin(model), EqualLayers()
            if is_first:
                self._verify_on_samples(model, form, state, watch)
            else:
                sample = self._sample(model, form, 0)
                self.follow_precedent(model, sample.inputs, state, watch)
        finally:
            self._form = None
        assert self.graph
        if self.graph.has_conditions or self.changes_model:
            raise NotReplayable("its steps depend on values that the host reads, or change the model")

    def _sample(self, model: Model, form: CallForm, seed: int) -> Sample:
        """The step then points at its pages, so the caller must keep it for as long as the step runs."""
        size = self.cache.size
        lengths = [min(_SAMPLE_TOKENS + seed - row % 3, size.capacity - 1) for row in range(size.rows)]
        sample = made_up(model, form, self.cache.page_layout, lengths, seed=seed)
        self.cache.point_at(sample.rows)
        if self._adapters:
            for row, name in zip(sample.rows, itertools.cycle(self._adapters.names[::-1])):
                row.adapter = name
            self._adapters.choose(sample.rows)
        return sample

    def _verify_on_samples(self, model: Model, form: CallForm, state: ModelState, watch: Watch) -> None:
        for seed in range(STEPS_TO_VERIFY):
            sample = self._sample(model, form, seed)
            inputs = sample.inputs | {form.cache_keyword: caches.shallow_copy(sample.inputs[form.cache_keyword])}
            run = functools.partial(payoff.timed, functools.partial(model, **inputs), model.device)
            with programs(ProgramUse.OFF):  # so that it runs the code that the graph will stand for
                stock, eager_time = run() if seed else watch(run)
            self.verify(model, sample.inputs, stock, state, checks_fusion=True)
            if not self.can_be_followed:
                raise NotReplayable("its steps run code, or kernels, that cannot be followed to other sizes")
        self.precedent.saving = max(sum(eager_time) - self.replay_seconds, 0)
        self._require_separate_rows()

    def _require_separate_rows(self) -> None:
        """The last row is the one that would lose if the rows competed, as for an expert's capacity."""
        assert self.graph
        together = self.graph.trial()[-1]
        self.inputs.tensors[TOKENS][:-1] = 0
        precision = closeness.coarsest(self.precedent.precision, together.dtype)
        if not closeness.is_within(closeness.error(self.graph.trial()[-1], together), 0.0, precision):
            raise NotReplayable("a row's logits depend on the other rows")

    def _new_runs(self, model: Model, inputs: Inputs) -> StepRuns:
        assert self._form
        return _PagedRuns(model, self._form, inputs, self)

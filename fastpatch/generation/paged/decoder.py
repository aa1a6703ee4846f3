"""The decoder of a call that may use pages.

It runs equal prompts once. Its rows go into pages if there are several, or once the call has company. If pages cannot
serve them any longer, they go back into a stock cache, and the call goes on as any other.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.decoder import ModelDecoder
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.transfer import upload
from fastpatch.generation.named_adapters import NOT_IN_PAGES, with_names
from fastpatch.generation.paged import rows as paged_rows
from fastpatch.generation.paged.adapters import live_dropouts
from fastpatch.generation.paged.beams import FEWEST_TOKENS_OF_BEAMS, BeamPages
from fastpatch.generation.paged.forms import MASK, POSITIONS, has_only_text
from fastpatch.generation.paged.prompts import Prompts
from fastpatch.generation.paged.requests import Ride
from fastpatch.generation.paged.rows import HOST, Row
from fastpatch.generation.paged.runner import Demand
from fastpatch.generation.paged.scheduler import Scheduler
from fastpatch.generation.prompt import run_prompt
from fastpatch.generation.session import Session
from fastpatch.generation.state.cache import length_of
from fastpatch.graphs import memory
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.failures import NotReplayable
from fastpatch.graphs.outcome import Outcome
from fastpatch.ops.attention.pages import PageLayout


class PagedDecoder(ModelDecoder):
    """For a call whose cache nobody sees before it ends. While its rows are in pages, the stock cache holds no keys.

    If the call gives the `names` of its rows' adapters, the model is its twin.
    """

    def __init__(
        self,
        model: Model,
        call: Call,
        model_kwargs: Inputs,
        scheduler: Scheduler,
        outcome: Outcome,
        names: list[str] | None,
    ) -> None:
        self._graphs, self._names = scheduler.graphs, names
        super().__init__(model, call, model_kwargs, Session(model, self._graphs, outcome), is_given_a_cache=False)
        if names is not None:
            self._session.refuse(NOT_IN_PAGES)
        self._scheduler, self._outcome, self._device = scheduler, outcome, model.device
        self._first_inputs, self._count = (call.input_ids, model_kwargs.copy()), len(call.input_ids)
        self._adapters: Sequence[str | None] = names or [None] * self._count
        self._needs_pages = names is not None or (model.training and bool(live_dropouts(model)))  # to replay at all
        is_small_search = call.config.num_beams > 1 and call.input_ids.numel() < FEWEST_TOKENS_OF_BEAMS
        self._may_use_pages = self._needs_pages or not is_small_search
        self._sources: Tensor | None = None  # for each row, its row of the stock cache, while that has fewer
        self._layout: PageLayout | None = None  # set while the rows are in pages
        self._rows: dict[int, Row] = {}  # that have not stopped, by their numbers
        self._beam_pages: BeamPages | None = None
        self._model_ahead: tuple[ModelState, int] | None = None  # as the step that ran ahead has found it
        self._length = 0  # of the stock cache that those would make
        self._all_logits: Tensor | None = None  # of the last step, with older ones for the rows that have stopped
        self._row_numbers: Tensor | None = None  # of the other rows, once there are such

    def __exit__(self, *failure: object) -> None:
        try:
            if self._layout and self._keeps_cache and not any(failure):
                self._leave_pages(self._layout)
        finally:
            self._rows, self._beam_pages = {}, None
            super().__exit__(*failure)

    @functools.cached_property
    def _prompts(self) -> Prompts:
        return Prompts.read(*self._first_inputs, self._adapters)

    @property
    def _reach(self) -> int:
        return max([row.reach for row in self._rows.values()])

    @property
    def _wants_pages(self) -> bool:
        return self._may_use_pages and (self._count > 1 or self._needs_pages or self._scheduler.is_shared)

    def prefill(self, input_ids: Tensor) -> Tensor:
        if self._count == 1 and not self._scheduler.is_shared:
            return super().prefill(input_ids)
        try:
            with self._scheduler.runner() as runner:
                runner.find_state()
        except NotReplayable as failure:
            self._note_refusal(failure)
            self._may_use_pages = False
            return super().prefill(input_ids)
        return self._scheduler.company.once_there_is_memory(functools.partial(self._run_distinct_prompts, input_ids))

    def _note_refusal(self, failure: NotReplayable) -> None:
        """Any other call may still replay on a static cache, which gives its own reasons."""
        if self._names is not None:
            self._session.refuse(f"{NOT_IN_PAGES}, as {failure}")

    def _run_distinct_prompts(self, input_ids: Tensor) -> Tensor:
        """In company it also moves the keys into pages, so that a call holds nothing while it waits for memory."""
        form, given = self._scheduler.form, self._first_inputs[1]
        twins = self._prompts.twins if has_only_text(form, given) else range(self._count)
        places = {twin: place for place, twin in enumerate(dict.fromkeys(twins))}
        inputs, tokens = given | {form.cache_keyword: form.new_cache()}, input_ids
        names = None  # unless they are fewer than the model has been given
        if len(places) < self._count:
            self._sources = upload([places[twin] for twin in twins], torch.long, self._device)
            distinct = upload(list(places), torch.long, self._device)
            inputs |= {x: given[x].expand_as(tokens)[distinct] for x in (MASK, POSITIONS) if given.get(x) is not None}
            tokens, names = tokens[distinct], self._names and [self._names[row] for row in places]
        with with_names(self._scheduler.model if names else self._model, names) as model:
            outputs = run_prompt(model, tokens, self._config, inputs)
        logits = outputs.logits[:, -1]
        logits = logits[self._sources] if self._sources is not None else logits.clone()
        if self._scheduler.is_shared:
            self._enter_pages(inputs[form.cache_keyword], input_ids.shape[1])
        self.model_kwargs[form.cache_keyword] = inputs[form.cache_keyword]
        self._begin(input_ids, outputs)
        return logits

    def prepare_step(self, text: Tensor) -> None:
        self._settle(text)
        if self._layout is None:
            super().prepare_step(text)

    def step(self, text: Tensor) -> Tensor:
        self._settle(text)
        logits = self._step_or_leave(self._layout, text) if self._layout else None
        return super().step(text) if logits is None else logits

    def reorder(self, rows: Tensor) -> None:
        if self._sources is not None and self._may_use_pages:
            return  # No step has run, so the beams of a prompt are still the same.
        if self._sources is not None:
            rows, self._sources = self._sources[rows], None
        if self._layout is None:
            self._may_use_pages = False
            return super().reorder(rows)
        try:
            self._beam_pages = self._beam_pages or BeamPages(list(self._rows.values()))
            return self._beam_pages.reorder(rows.to(self._device))
        except torch.OutOfMemoryError:
            self._beam_pages = None
        self._leave_pages(self._layout)
        super().reorder(rows)

    def retire(self, has_stopped: Sequence[bool]) -> None:
        """Their pages are free at once. The logits of a retired row stay as they last were."""
        self._rows = {number: row for number, row in self._rows.items() if not has_stopped[number]}
        self._row_numbers = None

    def step_ahead(self, text: Tensor) -> Tensor | None:
        if self._layout is None:
            return None if self._wants_pages else super().step_ahead(text)
        logits = self._step_or_leave(self._layout, text)
        self._is_ahead = logits is not None
        if self._has_own_streamer and (state := self._scheduler.model_state):
            self._model_ahead = state, state.weight_versions()
        return logits

    def is_step_outdated(self) -> bool:
        if self._layout is None or self._model_ahead is None:
            return self._layout is None and super().is_step_outdated()
        state, versions = self._model_ahead
        return not self._graphs.holds(state) or state.weight_versions() != versions

    def _undo_step_ahead(self) -> None:
        if self._layout and self._is_ahead:
            self._is_ahead = False
            self._count_steps(-1)
        super()._undo_step_ahead()

    def _count_steps(self, steps: int) -> None:
        for row in self._rows.values():
            row.advance(steps)
        self._length += steps
        self._outcome.steps += steps

    def _step_or_leave(self, layout: PageLayout, text: Tensor) -> Tensor | None:
        """None if the rows have had to go back into the stock cache, with no step done."""
        with contextlib.suppress(NotReplayable):
            return self._step_in_pages(layout, text[:, -1:])
        self._leave_pages(layout)
        return None

    def _settle(self, text: Tensor) -> None:
        """Before a step: puts the rows into pages if they belong there, and otherwise each into the stock cache."""
        if self._layout is None and self._wants_pages:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._enter_pages(self.cache, text.shape[1] - 1)
            self._may_use_pages = False
        if self._sources is not None:
            self.cache.reorder_cache(self._sources)
            self._sources = None

    def _enter_pages(self, cache: Any, length: int) -> None:
        """The cache must have seen so many tokens. Does nothing if pages cannot serve the call."""
        prompts, scheduler = self._prompts, self._scheduler
        if not (self._may_use_pages and prompts.is_padded_on_the_left):
            return
        if self._keeps_cache and prompts.lengths != [prompts.tokens.shape[1]]:
            return
        try:
            with scheduler.runner() as runner:
                runner.require_pages()
                self._session.hand_back_cache()
                layout, added = paged_rows.layout_of(cache), length - prompts.tokens.shape[1]
                twins = range(self._count) if self._sources is None else prompts.twins
                firsts = {
                    row: Row(prompts.lengths[row] + added, prompts.position_offsets[row], adapter=self._adapters[row])
                    for row in dict.fromkeys(twins)
                }
                reach = max(row.reach for row in firsts.values())
                if reach > scheduler.form.limit or length_of(cache) != length:
                    return
                runner.step_for(layout, self._count, reach, Demand(len(scheduler.company), scheduler.is_shared))
        except NotReplayable as failure:
            return self._note_refusal(failure)
        pages = sum(paged_rows.pages_for(row.length) for row in firsts.values()) + self._count - len(firsts)
        scheduler.company.take_room(layout.nbytes * pages)
        paged_rows.load(cache, layout, list(firsts.values()))
        self._rows = {row: firsts[row] if twin == row else firsts[twin].fork() for row, twin in enumerate(twins)}
        self._layout, self._length, self._sources = layout, length, None
        self._session.close(keeps_cache=False)
        caches.drop_keys(cache)

    def _step_in_pages(self, layout: PageLayout, tokens: Tensor) -> Tensor:
        if self._reach > self._scheduler.form.limit:
            raise NotReplayable("a row has outgrown what pages serve")
        self._make_room(layout)
        if len(self._rows) < self._count and self._row_numbers is None:
            self._row_numbers = upload(list(self._rows), torch.long, self._device)
        numbers, rows = self._row_numbers, list(self._rows.values())
        tokens = tokens if numbers is None else tokens.index_select(0, numbers)
        logits = self._scheduler.step(Ride(id(self), layout, rows, tokens, self._has_callbacks))
        self._count_steps(1)
        if numbers is None:
            self._all_logits = logits
            return logits
        if self._all_logits is None:
            self._all_logits = logits.new_zeros(self._count, logits.shape[1])
        return self._all_logits.index_copy_(0, numbers, logits)

    def _make_room(self, layout: PageLayout) -> None:
        """For each row's next token. While it waits for memory, its pages lie on the host."""
        company = self._scheduler.company

        def add_pages(rows: list[Row]) -> None:
            for row in (row for row in rows if row.is_full):
                company.take_room(layout.nbytes)
                row.add_page(layout, self._device)

        def come_back() -> list[Row]:
            company.take_room(layout.nbytes * len({id(page) for row in parked for page in row.pages}))
            add_pages(rows := paged_rows.moved(parked, self._device))
            return rows

        with contextlib.suppress(torch.OutOfMemoryError):
            return add_pages(list(self._rows.values()))
        parked = self._move_rows(HOST)
        memory.evict(self._device)
        try:
            self._rows = dict(zip(self._rows, company.once_there_is_memory(come_back), strict=True))
        except torch.OutOfMemoryError:  # A stock cache may need less, as it has no room to spare.
            raise NotReplayable("there was no memory for its pages") from None

    def _move_rows(self, device: torch.device) -> list[Row]:
        rows = paged_rows.moved(list(self._rows.values()), device)
        self._rows = dict(zip(self._rows, rows, strict=True))
        return rows

    def _leave_pages(self, layout: PageLayout) -> None:
        """Rows that have stopped get zeros for their keys. If both caches do not fit at once, it goes by the host."""
        cache, self._beam_pages = self.cache, None

        def export(device: torch.device) -> None:
            rows = [self._rows.get(number) or Row() for number in range(self._count)]
            paged_rows.export(rows, layout, cache, self._length, device)

        try:
            export(next(iter(self._rows.values())).pages[0].device)
        except torch.OutOfMemoryError:
            caches.drop_keys(cache)
            self._move_rows(HOST)
            export(HOST)
        self._layout, self._rows, self._may_use_pages = None, {}, False
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.to(self._device), layer.values.to(self._device)

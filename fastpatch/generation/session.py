"""The steps of one generate call: replayed where a trusted graph fits, and otherwise run as stock runs them."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.compat import caches, generation
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation import inputs as static_inputs
from fastpatch.generation.graphs import CacheWithSteps, ModelGraphs
from fastpatch.generation.inputs import InputLayout
from fastpatch.generation.outcome import Outcome
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.graphs import pool
from fastpatch.graphs.capture import ConditionFailed, for_any_call
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.pool import Lease

_ROOM_FOR_A_CACHE = 3  # times its size: for itself, for a stock copy to verify it by, and to hand it back
_TABLE_OFFSET = 4  # some tables of positions start at 2
_MOST_FRESH_STEPS = 3  # in a row, before a call is taken to change its inputs' shapes at every step
_STEPS_TO_FORGIVE, _STEPS_BETWEEN_TRIMS = 64, 32

_turn = threading.RLock()


@contextlib.contextmanager
def host_turn() -> Iterator[None]:
    """For Python-bound work. Threads that do it at once hand the GIL on at each operator, and all run much slower."""
    has_turn = _turn.acquire(timeout=1)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()


class Session:
    def __init__(self, model: Model, graphs: ModelGraphs, outcome: Outcome) -> None:
        self._model, self._graphs, self._outcome, self._device = model, graphs, outcome, model.device
        self._names, self._position_limits = generation.names_of(model), generation.position_limits(model)
        self._guards: Guards | None = None
        self._weights: list[UntypedStorage] = []  # kept alive while graphs may read them
        self._lease: Lease | None = None
        self._stock_cache: Any = None  # set while the leased cache holds its state; it then has views of that
        self._loaded: dict[int, Step] = {}  # by width, the steps that hold this call's inputs
        self._failed_key: Hashable = None
        self._is_refused, self._fresh_steps, self._eager_steps = False, 0, 0
        self._first_length: int | None = None  # of the cache: up to here, the beams of an input are alike
        self._highest_position = 0  # less the cache's length
        self.last: Step | None = None  # if the last step was replayed

    @property
    def _cache(self) -> static_cache.StaticCache:
        assert self._lease
        return self._lease.entry.cache

    def advance(self, tokens: Tensor) -> Tensor | None:
        """Replays a step whose other inputs follow from the cache's length. None if `forward` must run it."""
        step = self._loaded.get(tokens.shape[1])
        if step is None or not self._has_room(tokens.shape[1]):
            return None
        step.inputs.tensors[self._names.tokens].copy_(tokens)
        return self._replay(step)

    def forward(self, inputs: Inputs) -> Any:
        """What the model returns for these inputs, of which a replay gives the logits and the cache."""
        found = None
        if not self._is_refused:
            with self._standing_down():
                found = self._find(inputs)
        if found and found[1].is_trusted:
            step, keyword = found[1], found[0].cache_keyword
            if (logits := self._replay(step)) is not None:
                return step.output_class(logits=logits, **{keyword: inputs[keyword]})
        self._unload(copies=True)
        self.last, self._eager_steps = None, self._eager_steps + 1
        if found and self._lease and not found[1].is_trusted:
            with host_turn():
                return self._forward_and_verify(inputs, *found)
        self._release()
        if self._eager_steps % _STEPS_BETWEEN_TRIMS == 1:
            pool.trim(self._device)
        return self._model(**inputs)

    def can_run_ahead(self, *, must_undo: bool) -> bool:
        """Whether another step like the last can be replayed with no harm done if it is not wanted."""
        step = self.last
        if step is None or step.graph is None or step.graph.has_conditions or step.changes_model:
            return False
        positions = self._cache.length, self._cache.length + self._highest_position
        # A step that stock would never run may look past the end of a table of positions.
        is_near_an_end = any(0 <= size - at <= _TABLE_OFFSET for size in step.graph.table_sizes for at in positions)
        return self._has_room(1) and not is_near_an_end and (self._cache.can_roll_back or not must_undo)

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

    def close(self, *, keeps_cache: bool) -> None:
        try:
            self._unload(copies=keeps_cache)
        finally:
            if self._lease and self._outcome.steps >= _STEPS_TO_FORGIVE and not self._outcome.reason:
                self._graphs.shelf.forgive(self._lease.key)
            self._release()
            self._weights = []

    def note_prompt(self, model_kwargs: Inputs) -> None:
        """Takes the arguments for the first step."""
        keyword, positions = caches.keyword_in(model_kwargs), model_kwargs.get(self._names.positions)
        if keyword and not caches.oddity(cache := model_kwargs[keyword]):
            self._first_length = static_cache.length_of(cache)
            if isinstance(positions, Tensor) and positions.numel():
                self._highest_position = int(positions[..., -1].max()) - self._first_length

    def _has_room(self, width: int) -> bool:
        return self._cache.length + width <= self._cache.layout.limit

    def _replay(self, step: Step) -> Tensor | None:
        try:
            logits = step.run()
        except ConditionFailed as failure:
            assert self._lease
            self._unload(copies=True)
            self._fail(failure)
            return None
        self.last, self._fresh_steps = step, 0
        self._outcome.steps += 1
        return logits

    def _find(self, inputs: Inputs) -> tuple[InputLayout, Step]:
        """The step for these inputs, on a leased cache. If it is trusted, it is loaded and ready."""
        if (keyword := caches.keyword_in(inputs)) is None:
            raise NotReplayable("it keeps no cache")
        cache, width = inputs[keyword], static_inputs.width_of(self._model, inputs)
        if cache is not self._stock_cache or not self._has_room(width):
            self._unload(copies=True)
            self._lease_for(inputs, cache, width)
        assert self._lease
        entry, is_loaded = self._lease.entry, self._stock_cache is not None
        length = entry.cache.length if is_loaded else static_cache.length_of(cache)
        layout = static_inputs.layout_of(self._model, inputs, entry.cache.layout, length)
        if (step := entry.steps.get(layout)) is None:
            self._fresh_steps += 1
            if self._fresh_steps > _MOST_FRESH_STEPS:
                raise NotReplayable("its inputs change shape from step to step")
            with for_any_call(self._device):
                step = Step(layout, entry.cache)
        if step.is_trusted:
            if not is_loaded:
                entry.cache.load(cache, inputs.get(self._names.mask))
                entry.cache.export(cache, copies=False)  # which frees the stock tensors
                self._stock_cache = cache
            step.inputs.load(inputs, length, is_new_call=self._loaded.get(width) is not step)
            self._loaded[width] = step
        return layout, step

    def _lease_for(self, inputs: Inputs, cache: caches.Cache, width: int) -> None:
        graphs, model, kind = self._graphs, self._model, self._device.type
        for failures in graphs.state_changes, graphs.shelf:  # spares a step that must wait the work below
            failures.require_no_failure(self._failed_key)
        pads_cross = static_inputs.can_pad_encoder(model, inputs)
        if pads_cross and (mask := inputs.get(static_inputs.ENCODER_MASK)) is not None and not mask.any(1).all():
            self._is_refused = True
            raise NotNow("a row of its encoder's mask hides every token")  # so the spare room would count
        if self._guards is None:  # not before the prompt has run, as that may change the model
            self._guards, self._weights = graphs.check(model, self._device)
        layout = static_cache.layout_of(
            cache,
            new_tokens=width,
            position_limits=self._position_limits,
            pads_cross=pads_cross,
            sparse_from=graphs.sparse_from,
        )
        if static_cache.length_of(cache) + width > layout.limit:
            raise NotNow("a draft ran across the end of a window")
        key = layout, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        if self._lease and self._lease.key == key:
            return
        self._release()
        self._failed_key = key
        for failures in graphs.state_changes, graphs.shelf:
            failures.require_no_failure(key)
        self._failed_key, lease = None, graphs.shelf.lease(key, self._device)
        if graphs.guards is not self._guards:  # another thread has seen the model change
            self._guards = None
            graphs.shelf.release(lease)
            raise NotNow("the model changed during the call")
        self._lease = lease
        if lease.entry is None:
            pool.require_room(self._device, _ROOM_FOR_A_CACHE * layout.nbytes)
            with for_any_call(self._device):
                lease.entry = CacheWithSteps(layout, self._device)

    def _forward_and_verify(self, inputs: Inputs, layout: InputLayout, step: Step) -> Any:
        """Returns the stock step's result, whatever becomes of the graph."""
        assert self._lease and self._guards
        guards, keyword, before = self._guards, layout.cache_keyword, None
        with self._standing_down(), for_any_call(self._device):
            before = caches.snapshot(inputs[keyword])
        held_before, loose = guards.hold(), guards.loose_tensors()
        stock = self._model(**inputs)
        if before is None:
            return stock
        with self._standing_down():
            if not (held_before and guards.hold() and guards.has_loose_tensors(loose)):
                failure = NotNow("its steps keep state on the model")
                self._graphs.state_changes.note_failure(self._lease.key, failure)
                self._guards, self._failed_key = None, self._lease.key
                self._release()
                raise failure
            if stock.get(keyword) is not inputs[keyword]:
                raise NotReplayable("its steps replace the cache")
            with for_any_call(self._device):
                self._cache.load(before, inputs.get(self._names.mask))
                step.verify(self._model, inputs | {keyword: before}, stock, guards)
            self._lease.entry.keep(layout, step)
        return stock

    @contextlib.contextmanager
    def _standing_down(self) -> Iterator[None]:
        try:
            with explained():
                yield
        except NotReplayable as failure:
            self._unload(copies=True)
            self._fail(failure)

    def _fail(self, failure: NotReplayable) -> None:
        self._outcome.reason = str(failure)
        self._is_refused |= not isinstance(failure, NotNow)
        if self._lease:
            self._graphs.shelf.note_failure(self._lease.key, failure)
            self._failed_key, self._lease, self.last = self._lease.key, None, None

    def _unload(self, *, copies: bool) -> None:
        """Hands the state back to the stock cache, or leaves it views that nobody will read."""
        if self._stock_cache is not None:
            if copies:
                self._cache.export(self._stock_cache, copies=True)
            self._stock_cache, self._loaded, self.last = None, {}, None

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease and lease.entry and lease.entry.steps:
            self._graphs.shelf.release(lease)

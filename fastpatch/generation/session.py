"""The steps of one generate call: replayed where a trusted graph fits, and otherwise run as stock runs them."""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fastpatch.compat import caches, generation
from fastpatch.compat.generation import TABLE_OFFSET, Inputs, Model
from fastpatch.generation import inputs as static_inputs
from fastpatch.generation.graphs import CacheWithSteps, ModelGraphs
from fastpatch.generation.inputs import InputLayout
from fastpatch.generation.loops.transfer import Download
from fastpatch.generation.outcome import Outcome
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.graphs import pool
from fastpatch.graphs.capture import ConditionFailed, autocast_dtype, for_any_call
from fastpatch.graphs.failures import NotNow, NotReplayable, explained
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.pool import Failures, Lease

_ROOM_FOR_A_CACHE = 2.25  # times its size: for itself, for a stock copy to verify it by or hand back, and for scratch
_STEPS_TO_FORGIVE, _STEPS_BETWEEN_TRIMS = 64, 32

_turns: "dict[torch.device, threading.RLock]" = {}


@contextlib.contextmanager
def host_turn(device: torch.device) -> Iterator[None]:
    """For Python-bound work. Threads that do it at once hand the GIL on at each operator, and all run much slower."""
    turn = _turns.setdefault(device, threading.RLock())  # another GPU's work need not wait for this one's
    has_turn = turn.acquire(timeout=1)  # a hook may be waiting for another thread
    try:
        yield
    finally:
        if has_turn:
            turn.release()


class _Key(NamedTuple):
    """All that one step's graph is for, beside the model."""

    cache: static_cache.CacheLayout
    inputs: InputLayout
    autocast: torch.dtype | None


class Session:
    def __init__(self, model: Model, graphs: ModelGraphs, outcome: Outcome) -> None:
        self._model, self._graphs, self._outcome, self._device = model, graphs, outcome, model.device
        self._names, self._position_limits = generation.names_of(model), generation.position_limits(model)
        self._guards: Guards | None = None
        self._weights: list[UntypedStorage] = []  # kept alive while graphs may read them
        self._lease: Lease | None = None
        self._stock_cache: Any = None  # set while the leased cache holds its state; it then has views of that
        self._loaded: dict[int, Step] = {}  # by width, the steps that hold this call's inputs
        self._keys: dict[Step, _Key] = {}  # of the leased steps that this call has used
        self._changing_key: _Key | None = None  # of a step that has changed the model
        self._refusal = ""  # why no later step of this call can be replayed
        self._is_encoder_checked, self._replayed_steps, self._eager_steps = False, 0, 0
        self._first_length: int | None = None  # of the cache: up to here, the beams of an input are alike
        self._first_positions: Download | None = None
        self._ready: Step | None = None  # that was replayed last, or prepared
        self.has_new_step = False  # whether one has earned trust in this call

    @property
    def _cache(self) -> static_cache.StaticCache:
        assert self._lease
        return self._lease.entry.cache

    @property
    def has_idle_graphs(self) -> bool:
        return len(self._graphs.shelf) > 0

    def advance(self, tokens: Tensor) -> Tensor | None:
        """Replays a step whose other inputs follow from the cache's length. None if `forward` must run it."""
        step = self._loaded.get(tokens.shape[1])
        if step is None or not self._has_room(tokens.shape[1]):
            return None
        step.inputs.tensors[self._names.tokens].copy_(tokens)
        return self._replay(step)

    def prepare(self, inputs: Inputs) -> None:
        """Loads the trusted step for these inputs, if there is one, for `advance` to run."""
        with contextlib.suppress(NotReplayable), explained():
            if (step := self._recorded_step(self._key_for(inputs))) and step.is_trusted:
                self._load(step, inputs)
                self._ready = step

    def forward(self, inputs: Inputs) -> Any:
        """What the model returns for these inputs, of which a replay gives the logits and the cache."""
        step = None
        with self._outcome.standing_down():
            step = self._find(inputs)
        if step and step.is_trusted and (logits := self._replay(step)) is not None:
            keyword = step.inputs.layout.cache_keyword
            return step.output_class(logits=logits, **{keyword: inputs[keyword]})
        self._unload(copies=True)
        if step and not step.is_trusted:
            with host_turn(self._device):
                stock = self._forward_and_verify(inputs, step)
            if step not in self._keys:  # it failed, and the failure's frames hold its memory in a cycle
                del step
                self._release()
                gc.collect()
            return stock
        self._release()
        self._eager_steps += 1
        if self._eager_steps % _STEPS_BETWEEN_TRIMS == 1:
            pool.trim(self._device)
        return self._model(**inputs)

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

    def close(self, *, keeps_cache: bool) -> None:
        try:
            self._unload(copies=keeps_cache)
        finally:
            self._release()
            self._weights = []
            self._graphs.allowance.earn(replayed=self._replayed_steps, eager=self._eager_steps)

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
        """Less the cache's length."""
        return max(self._first_positions.wait()) - (self._first_length or 0) if self._first_positions else 0

    def _has_room(self, width: int) -> bool:
        return self._cache.length + width <= self._cache.layout.limit and width <= self._cache.layout.widest

    def _replay(self, step: Step) -> Tensor | None:
        self._cache.make_room(step.inputs.layout.width)
        try:
            logits = step.run()
        except ConditionFailed as failure:
            self._unload(copies=True)
            self._drop(step, failure)
            self._guards = None  # the other branch may change the model
            return None
        self._ready = step
        self._outcome.steps += 1
        self._replayed_steps += 1
        return logits

    def _find(self, inputs: Inputs) -> Step:
        """The step for these inputs, on a leased cache. If it is trusted, it is loaded and ready to run."""
        key = self._key_for(inputs)
        step = self._recorded_step(key) or self._new_step(key)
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

    def _key_for(self, inputs: Inputs) -> _Key:
        if self._refusal:
            raise NotReplayable(self._refusal)
        if (keyword := caches.keyword_in(inputs)) is None:
            raise NotReplayable("it keeps no cache")
        cache, width = inputs[keyword], static_inputs.width_of(self._model, inputs)
        if cache is self._stock_cache and self._has_room(width):
            cache_layout, length = self._cache.layout, self._cache.length
        else:
            self._unload(copies=True)
            cache_layout, length = self._cache_layout(inputs, cache, width), static_cache.length_of(cache)
        return _Key(
            cache=cache_layout,
            inputs=static_inputs.layout_of(self._model, inputs, cache_layout, length),
            autocast=autocast_dtype(self._device),
        )

    def _cache_layout(self, inputs: Inputs, cache: caches.Cache, width: int) -> static_cache.CacheLayout:
        try:
            # Not before the prompt has run, as that may change the model. Nor while steps that change it must wait.
            if self._guards is None:
                self._graphs.state_changes.require_no_failure(self._changing_key)
                self._guards, self._weights = self._graphs.check(self._model, self._device)
            pads_cross = static_inputs.can_pad_encoder(self._model, inputs)
            mask = inputs.get(static_inputs.ENCODER_MASK)
            if pads_cross and mask is not None and not self._is_encoder_checked and not mask.any(1).all():
                raise NotReplayable("a row of its encoder's mask hides every token")  # so the spare room would count
            self._is_encoder_checked = True
            layout = static_cache.layout_of(
                cache,
                new_tokens=width,
                position_limits=self._position_limits,
                pads_cross=pads_cross,
                sparse_from=self._graphs.sparse_from,
            )
        except NotReplayable as failure:
            self._refusal = "" if isinstance(failure, NotNow) else str(failure)
            raise
        if static_cache.length_of(cache) + width > layout.limit:
            raise NotNow("a draft ran across the end of a window")
        return layout

    def _recorded_step(self, key: _Key) -> Step | None:
        """Leases a cache for this key, and looks among its steps."""
        graphs = self._graphs
        graphs.state_changes.require_no_failure(key)
        graphs.shelf.require_no_failure(key)
        if not (self._lease and self._lease.key == (key.cache, key.autocast)):
            self._unload(copies=True)
            self._release()
            self._lease = graphs.shelf.lease((key.cache, key.autocast), self._device)
            if graphs.guards is not self._guards:  # another thread has seen the model change
                self._guards = None
                raise NotNow("the model changed during the call")
        if self._lease.entry and (step := self._lease.entry.steps.get(key.inputs)):
            self._keys[step] = key
            return step
        return None

    def _new_step(self, key: _Key) -> Step:
        assert self._lease
        graphs = self._graphs
        graphs.shelf.require_no_failure(key.cache)
        if any(other.inputs.width == key.inputs.width and not x.is_trusted for x, other in self._keys.items()):
            self._keys = {x: other for x, other in self._keys.items() if x.is_trusted}
            graphs.shelf.note_failure(key.cache, changing := NotNow("its inputs change shape from step to step"))
            raise changing
        graphs.allowance.spend()
        try:
            with for_any_call(self._device):
                if self._lease.entry is None:
                    pool.require_room(self._device, _ROOM_FOR_A_CACHE * key.cache.nbytes)
                    self._lease.entry = CacheWithSteps(key.cache, self._device)
                step = Step(key.inputs, self._cache)
        except NotReplayable as failure:
            graphs.shelf.note_failure(key, failure)
            raise
        self._keys[step] = key
        return step

    def _forward_and_verify(self, inputs: Inputs, step: Step) -> Any:
        """Returns the stock step's result, whatever becomes of the graph."""
        assert self._lease and self._guards
        guards, key, keyword = self._guards, self._keys[step], step.inputs.layout.cache_keyword
        try:
            with for_any_call(self._device):
                snapshot = caches.Snapshot(inputs[keyword])
        except NotReplayable as failure:
            self._drop(step, failure)
            self._release()
            return self._model(**inputs)
        held, loose = guards.hold(), guards.loose_tensors()
        stock = self._model(**inputs)
        if not (held and guards.hold() and guards.has_loose_tensors(loose)):
            self._drop(step, NotNow("its steps keep state on the model"), self._graphs.state_changes)
            self._guards, self._changing_key = None, key
            return stock
        try:
            if stock.get(keyword) is not inputs[keyword]:
                raise NotReplayable("its steps replace the cache")
            with for_any_call(self._device):
                before = snapshot.after_the_step()
                self._cache.load(before, inputs.get(self._names.mask))
                step.verify(self._model, inputs | {keyword: before}, stock, guards)
            self._lease.entry.keep(key.inputs, step)
            self.has_new_step |= step.is_trusted
        except NotReplayable as failure:
            self._drop(step, failure)
        return stock

    def _drop(self, step: Step, failure: NotReplayable, failures: Failures | None = None) -> None:
        assert self._lease
        key, self._outcome.reason = self._keys.pop(step), str(failure)
        (self._graphs.shelf if failures is None else failures).note_failure(key, failure)
        self._lease.entry.steps.pop(key.inputs, None)

    def _unload(self, *, copies: bool) -> None:
        """Hands the state back to the stock cache, or leaves it views that nobody will read."""
        if self._stock_cache is not None and copies:
            try:
                self._cache.export(self._stock_cache, copies=True)
            except torch.OutOfMemoryError:
                pool.evict(self._device)
                self._cache.export(self._stock_cache, copies=True)
        self._stock_cache, self._loaded, self._ready = None, {}, None

    def _release(self) -> None:
        lease, keys = self._lease, self._keys
        self._lease, self._keys = None, {}
        if lease:
            for key in keys.values() if self._outcome.steps >= _STEPS_TO_FORGIVE and not self._outcome.reason else ():
                self._graphs.shelf.forgive(key)
            self._graphs.shelf.release(lease)

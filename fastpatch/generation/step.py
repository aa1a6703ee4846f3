"""One decode step at one size: its graph, and the checks that earn it trust."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, experts, four_bit, generation, portable
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.inputs import InputLayout, Role, Slot, StaticInputs
from fastpatch.generation.lengths import StaticLengths
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.cache import StaticCache
from fastpatch.graphs.capture import ConditionFailed, Graph, reference, trial
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.fusion import fused
from fastpatch.graphs.fusion.launches import Plan
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.inventory import plain_parts
from fastpatch.graphs.operands import storage_of
from fastpatch.graphs.trust import agree, exact_sums
from fastpatch.sparse.attention import sharing_selections

STEPS_TO_VERIFY = 2
_POISON = 1e4  # zero times this is zero, and no other weight on it can go unseen


def _quantized_parts(model: Model) -> list[Tensor]:
    """With these, all that a weight consists of, whether or not it is a parameter itself."""
    return [part for x in model.parameters() for part in (*plain_parts(x), *four_bit.state_tensors(x))]


class Step:
    """It is verified on two steps of real calls, each of which has just run as stock runs it."""

    def __init__(self, layout: InputLayout, cache: StaticCache) -> None:
        self.inputs, self._cache = StaticInputs(layout, cache.position.device), cache
        self.graph: Graph[Tensor] | None = None
        self.is_trusted = False
        self.output_class: Any = None
        self.changes_model = False  # whether it writes to a buffer, which no roll back undoes
        self._weights: frozenset[int] = frozenset()
        self._barriers: set[Hashable] = set()

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + (self.graph.nbytes if self.graph else 0)

    def run(self) -> Tensor:
        """[batch, tokens, vocabulary] logits, which last until the next run."""
        assert self.graph
        logits = self.graph.replay()
        self._cache.length += self.inputs.layout.width
        return logits

    def verify(self, model: Model, inputs: Inputs, stock: Any, guards: Guards) -> None:
        """`inputs` have a snapshot of the cache, which is loaded, and `stock` is the real result of the step."""
        if not stock.logits.isfinite().any(-1).all() or stock.logits.isnan().any():
            raise NotNow("its logits held NaN or inf")
        if generation.reads_outputs(model) and (extra := set(stock) - {"logits", *caches.KEYWORDS}):
            raise NotReplayable(f"its steps also return {min(extra)}")
        model = portable.without_flash_attention(model)
        like = inputs[keyword := self.inputs.layout.cache_keyword]
        forward = functools.partial(self._forward, experts.reading_in_place(model), like)
        self.inputs.load(inputs, self._cache.length, is_new_call=True)
        if self.graph is None:
            self._compare_with_stock(model, inputs, functools.partial(self._forward, model, like))
            self._record(model, forward, guards, like, stock[keyword])
            self.output_class = type(stock)
            return
        # The same kernels run both ways, so anything that the graph froze shows, however little it moves the logits.
        try:
            replayed = self.graph.trial()
        except ConditionFailed as failure:
            raise NotReplayable(str(failure)) from None
        if not agree(replayed, trial(forward, replayed.device, functools.partial(fused, self._plan()))):
            raise NotReplayable("a replayed step differs from an eager one")
        self.is_trusted = True

    def _forward(self, model: Model, like: caches.Cache) -> Tensor:
        position, layout = self._cache.position, self.inputs.layout
        cursor = Cursor(position, position + layout.width)
        inputs = self.inputs.at(cursor)
        with self._cache.bound(like, cursor) as cache, StaticLengths(cursor, layout.width, self._cache.layout.capacity):
            logits = model(**inputs, **{layout.cache_keyword: cache}).logits
        position.copy_(cursor.end)
        return logits

    def _compare_with_stock(self, model: Model, inputs: Inputs, forward: Callable[[], Tensor]) -> None:
        device, keyword = self._cache.position.device, self.inputs.layout.cache_keyword
        selections: list[Tensor] = []
        with sharing_selections(selections, follows=False):
            expected = reference(
                lambda: model(**inputs | {keyword: caches.shallow_copy(inputs[keyword])}).logits, device, exact_sums
            )

        def check() -> None:
            self._cache.poison(_POISON)
            with sharing_selections(selections, follows=True):
                if not agree(trial(forward, device, exact_sums), expected):
                    raise NotReplayable("a static cache changes its logits")

        try:
            check()
        except NotNow:
            raise
        except NotReplayable:
            if not self._add_mask(model, inputs):
                raise
            check()

    def _add_mask(self, model: Model, inputs: Inputs) -> bool:
        """Given no mask, some models hide nothing, not even spare slots. Returns whether there was none."""
        layout, names, capacity = self.inputs.layout, generation.names_of(model), self._cache.layout.capacity
        is_unmasked = names.mask not in self.inputs.tensors and names.tokens in self.inputs.tensors
        if not (is_unmasked and capacity and generation.takes(model.__class__, names.mask)):
            return False
        mask = Slot(names.mask, Role.MASK, (len(self.inputs.tensors[names.tokens]), capacity), torch.long)
        self.inputs = StaticInputs(replace(layout, slots=(*layout.slots, mask)), self._cache.position.device)
        self.inputs.load(inputs, self._cache.length, is_new_call=True)
        return True

    def _plan(self) -> Plan:
        return Plan(self._weights, self._cache.position.device, four_bit.fusion_patterns(), barriers=self._barriers)

    def _capture(self, forward: Callable[[], Tensor], guards: Guards) -> Graph[Tensor]:
        """A graph in which fusion has gone past a barrier that it did not know is never run."""
        plan, known = self._plan(), len(self._barriers)
        graph = Graph(
            forward,
            self._cache.position.device,
            mode=functools.partial(fused, plan),
            warm_up_mode=functools.partial(fused, plan, poisons=True),
            borrowed=guards.storages,
        )
        return graph if len(self._barriers) == known else self._capture(forward, guards)

    def _record(
        self, model: Model, forward: Callable[[], Tensor], guards: Guards, before: caches.Cache, after: caches.Cache
    ) -> None:
        """`before` and `after` are stock's cache around this step."""

        def require_token_stored() -> None:  # a lost write would show only in the next step's logits
            if self._cache.has_missed_step(before, after, _POISON):
                raise NotReplayable("a replayed step does not store its token in the cache")

        self._weights = guards.parameter_storages | set(map(storage_of, _quantized_parts(model)))
        graph = self._capture(forward, guards)
        self._cache.poison(_POISON)  # the warm-up has left its token in a spare slot
        poisoned, warm_up = graph.trial(require_token_stored), graph.take_eager_result()
        self._cache.poison(0)
        if not (agree(poisoned, warm_up) and agree(graph.trial(), poisoned)):
            raise NotReplayable("a replayed step differs from an eager one")
        guards.depend_on(graph.storages)
        written = set(map(storage_of, graph.written))
        if not written.isdisjoint(self._weights):
            raise NotReplayable("its steps change its weights")
        self.changes_model = not written.isdisjoint([*guards.storages, *guards.loose_storages()])
        self.graph = graph

"""One decode step at one size: its graph, and the checks that earn it trust."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, experts, four_bit, generation, portable
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation import kinds
from fastpatch.generation.inputs import InputLayout, Role, Slot, StaticInputs
from fastpatch.generation.lengths import StaticLengths
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.cache import StaticCache
from fastpatch.graphs import payoff
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.capture import ConditionFailed, Graph, Mode, reference, trial
from fastpatch.graphs.closeness import is_close, is_same, precision_of
from fastpatch.graphs.exact import exact_rows, exact_sums
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.fusion import fused
from fastpatch.graphs.fusion.launches import Plan, Rules
from fastpatch.graphs.fusion.quantized import packed_product
from fastpatch.graphs.host_reads import Noted
from fastpatch.ops.core.operands import plain_parts, storage_of
from fastpatch.sparse.attention import sharing_selections
from fastpatch.sparse.rule import plans_of

STEPS_TO_VERIFY = 2
FUSION_DIFFERS = "its decode kernels gave other logits than the unfused step"
_POISON = 1e4  # zero times this is zero, and no other weight on it can go unseen


class FusionDiffers(NotNow):
    """The fused step has missed the rule for closeness, against the step that stock's operators compute."""


def _quantized_parts(model: Model) -> list[Tensor]:
    """With these, all that a weight consists of, whether or not it is a parameter itself."""
    return [part for x in model.parameters() for part in (*plain_parts(x), *four_bit.state_tensors(x))]


def _four_bit_patterns() -> Rules:
    operator = four_bit.product_operator()
    return {operator: functools.partial(packed_product, operator, four_bit.described)} if operator else {}


class Step:
    """It is verified on two steps of real calls, each of which has just run as stock runs it.

    On a backbone, which has no head, its "logits" are the last hidden states.
    """

    def __init__(self, layout: InputLayout, cache: StaticCache, *, fuses: bool) -> None:
        self.inputs, self._cache = StaticInputs(layout, cache.position.device), cache
        self._device, self._fuses = cache.position.device, fuses
        self.graph: Graph[Tensor] | None = None
        self.is_trusted = self.has_begun_recording = False
        self.output_class: Any = None
        self.output_name = ""
        self.replay_seconds = self.saving = 0.0  # of one replay, and what that saves on an eager step
        self._weights: frozenset[int] = frozenset()
        self._written_in_model: set[int] = set()
        self._barriers: set[Hashable] = set()

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + (self.graph.nbytes if self.graph else 0)

    @property
    def changes_model(self) -> bool:
        """Whether it writes to a buffer, which no roll back undoes."""
        return bool(self._written_in_model)

    def run(self, *, repeats_stock: bool = False) -> Tensor:
        """[batch, tokens, vocabulary] logits, which last until the next run.

        With `repeats_stock`, stock has just run the same step, and so the model's buffers have had their update.
        """
        assert self.graph
        with self.graph.undone(self._written_in_model) if repeats_stock else contextlib.nullcontext():
            logits = self.graph.replay()
        self._cache.length += self.inputs.layout.width
        return logits

    def verify(self, model: Model, inputs: Inputs, stock: Any, state: ModelState, *, checks_fusion: bool) -> None:
        """`inputs` have a snapshot of the cache, which is loaded, and `stock` is the real result of the step."""
        self.output_class, self.output_name = type(stock), generation.result_name(stock)
        expected = stock[self.output_name]
        if not expected.isfinite().any(-1).all() or expected.isnan().any():
            raise NotNow("its logits held NaN or inf")
        if generation.reads_outputs(model) and (extra := set(stock) - {self.output_name, *caches.KEYWORDS}):
            raise NotReplayable(f"its steps also return {min(extra)}")
        model = portable.without_flash_attention(model)
        like = inputs[keyword := self.inputs.layout.cache_keyword]
        forward = functools.partial(self._forward, self._on_our_kernels(model), like)
        self.inputs.load(inputs, self._cache.length, is_new_call=True)
        self.has_begun_recording = True
        if self.graph is None:
            self._compare_static_cache(model, inputs)
            graph, replayed = self._record(model, forward, state, like, stock[keyword])
            if self._fuses and checks_fusion:
                self._compare_fusion(model, inputs, forward, replayed, expected)
            self.graph = graph
            return
        # The same kernels run both ways, so anything that the graph froze shows, however little it moves the logits.
        try:
            replayed, self.replay_seconds = payoff.replay_seconds(self.graph.trial, self._device)
        except ConditionFailed as failure:
            raise NotReplayable(str(failure)) from None
        if not is_same(replayed, trial(forward, self._device, functools.partial(fused, self._plan(model)))):
            raise NotReplayable("a replayed step differs from an eager one")
        self.is_trusted = True

    def _on_our_kernels(self, model: Model) -> Model:
        if not self._fuses:
            return model
        return kinds.with_limits(experts.reading_in_place(model, lambda module: kinds.allows(module, "mlp")))

    def _forward(self, model: Model, like: caches.Cache) -> Tensor:
        """The step on the static cache."""
        position, layout = self._cache.position, self.inputs.layout
        cursor = Cursor(position, position + layout.width)
        inputs = self.inputs.at(cursor)
        with self._cache.bound(like, cursor) as cache, StaticLengths(cursor, layout.width, self._cache.layout.capacity):
            logits = model(**inputs, **{layout.cache_keyword: cache})[self.output_name]
        position.copy_(cursor.end)
        return logits

    def _unfused(self, model: Model, inputs: Inputs, mode: Mode) -> Tensor:
        """The step on stock's cache, which is left as it was."""
        keyword = self.inputs.layout.cache_keyword

        def forward() -> Tensor:
            return model(**inputs | {keyword: caches.shallow_copy(inputs[keyword])})[self.output_name]

        return reference(forward, self._device, mode)

    def _compare_static_cache(self, model: Model, inputs: Inputs) -> None:
        forward = functools.partial(self._forward, model, inputs[self.inputs.layout.cache_keyword])
        selections: list[Tensor] = []
        with sharing_selections(selections, follows=False):
            expected = self._unfused(model, inputs, exact_sums)

        def check() -> None:
            self._cache.poison(_POISON)
            with sharing_selections(selections, follows=True):
                if not is_same(trial(forward, self._device, exact_sums), expected):
                    raise NotReplayable("a static cache changes its logits")

        try:
            check()
        except NotNow:
            raise
        except NotReplayable:
            if not self._add_mask(model, inputs):
                raise
            check()

    def _compare_fusion(
        self, model: Model, inputs: Inputs, forward: Callable[[], Tensor], replayed: Tensor, stock: Tensor
    ) -> None:
        """Holds the fused logits to the rule for closeness.

        Rounding may tip a choice of experts, or of sparse attention's blocks, which moves the logits far more than
        rounding does. So a model that makes such choices gets a second comparison, in which all runs choose alike.
        """
        precision = precision_of(model)
        if is_close(replayed, stock, precision, lambda: self._unfused(model, inputs, exact_rows)):
            return
        routed = experts.reading_in_place(model, lambda _: False)
        if routed is model and not plans_of(model):
            raise FusionDiffers(FUSION_DIFFERS)
        selections: list[Tensor] = []
        routes: list[tuple[Tensor, Tensor]] = []

        @contextlib.contextmanager
        def sharing(*, follows: bool) -> Iterator[None]:
            with sharing_selections(selections, follows), experts.sharing_routes(routes, follows):
                yield

        with sharing(follows=False):
            stock = self._unfused(routed, inputs, contextlib.nullcontext)
        with sharing(follows=True):
            ours = trial(forward, self._device, functools.partial(fused, self._plan(model)))
        with sharing(follows=True):
            if not is_close(ours, stock, precision, lambda: self._unfused(routed, inputs, exact_rows)):
                raise FusionDiffers(FUSION_DIFFERS)

    def _add_mask(self, model: Model, inputs: Inputs) -> bool:
        """Given no mask, some models hide nothing, not even spare slots. Returns whether there was none."""
        layout, names, capacity = self.inputs.layout, generation.names_of(model), self._cache.layout.capacity
        is_unmasked = names.mask not in self.inputs.tensors and names.tokens in self.inputs.tensors
        if not (is_unmasked and capacity and generation.takes(model.__class__, names.mask)):
            return False
        mask = Slot(names.mask, Role.MASK, (len(self.inputs.tensors[names.tokens]), capacity), torch.long)
        self.inputs = StaticInputs(replace(layout, slots=(*layout.slots, mask)), self._device)
        self.inputs.load(inputs, self._cache.length, is_new_call=True)
        return True

    def _plan(self, model: Model) -> Plan:
        chosen = kinds.kinds_of(model) if self._fuses else frozenset()
        return Plan(self._weights, self._device, _four_bit_patterns(), barriers=self._barriers, kinds=chosen)

    def _capture(self, model: Model, forward: Callable[[], Tensor], state: ModelState) -> tuple[Graph[Tensor], Tensor]:
        """The graph, and the logits of an eager run of its launches.

        A graph in which fusion has gone past a barrier that it did not know is never run.
        """
        plan, known, noted = self._plan(model), len(self._barriers), Noted()
        eager = trial(forward, self._device, functools.partial(fused, plan, poisons=True), noted)
        graph = Graph(forward, self._device, noted, mode=functools.partial(fused, plan), borrowed=state.guards.storages)
        return (graph, eager) if len(self._barriers) == known else self._capture(model, forward, state)

    def _record(
        self, model: Model, forward: Callable[[], Tensor], state: ModelState, before: caches.Cache, after: caches.Cache
    ) -> tuple[Graph[Tensor], Tensor]:
        """The graph, and the logits of a replay. `before` and `after` are stock's cache around this step."""

        def require_token_stored() -> None:  # a lost write would show only in the next step's logits
            if self._cache.has_missed_step(before, after, _POISON):
                raise NotReplayable("a replayed step does not store its token in the cache")

        guards = state.guards
        self._weights = guards.parameter_storages | set(map(storage_of, _quantized_parts(model)))
        graph, eager = self._capture(model, forward, state)
        self._cache.poison(_POISON)  # the eager run has left its token in a spare slot
        poisoned = graph.trial(require_token_stored)
        self._cache.poison(0)
        if not (is_same(poisoned, eager) and is_same(graph.trial(), poisoned)):
            raise NotReplayable("a replayed step differs from an eager one")
        state.depend_on(graph.storages)
        written = set(map(storage_of, graph.written))
        if not written.isdisjoint(self._weights):
            raise NotReplayable("its steps change its weights")
        self._written_in_model = written.intersection([*guards.storages, *guards.loose_storages()])
        return graph, poisoned

"""One decode step at one size: its graph, and the order of the checks that earn it trust.

The first step of its form is verified on two steps of real calls, each of which has just run as stock runs it. What
that shows becomes a precedent. A step of another batch size or capacity follows it: it is captured at once, and gets
only the checks that bear on what is new about it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, formats, generation
from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.inputs import InputLayout, Role, Slot, StaticInputs
from fastpatch.generation.outputs import StepOutputs
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.state.cache import StaticCache
from fastpatch.generation.step_runs import FUSION_DIFFERS, POISON, FusionDiffers, StepRuns
from fastpatch.graphs import closeness, payoff
from fastpatch.graphs.cache import ModelState
from fastpatch.graphs.capture import ConditionFailed, Graph
from fastpatch.graphs.closeness import is_same
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.host_reads import Noted
from fastpatch.ops.core.operands import on_host_if_small, plain_parts, storage_of, unowned
from fastpatch.programs.decode.lookahead import order_of

STEPS_TO_VERIFY = 2
_MOST_ROUNDINGS = (
    16  # by which a deep model's logits move with the order of its sums, unless a router's tie falls otherwise
)
_DIFFERS = "a replayed step differs from an eager one"


def _quantized_parts(model: Model) -> list[Tensor]:
    """With these, all that a weight consists of, whether or not it is a parameter itself."""
    return [*(part for x in model.parameters() for part in plain_parts(x)), *formats.stored_tensors(model)]


class Step:
    """On a backbone, which has no head, its "logits" are the last hidden states."""

    def __init__(self, layout: InputLayout, cache: StaticCache, precedent: Precedent) -> None:
        self.inputs, self._cache = StaticInputs(layout, cache.position.device), cache
        self._device, self.precedent = cache.position.device, precedent
        self.graph: Graph[Tensor] | None = None
        self.is_trusted = self.has_begun_recording = False
        self.can_be_followed = False  # whether its precedent holds for other sizes
        self.replay_seconds = 0.0
        self._written_in_model: set[int] = set()
        self._barriers: set[Any] = set()

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + (self.graph.nbytes if self.graph else 0)

    @property
    def changes_model(self) -> bool:
        """Whether it writes to a buffer, which no roll back undoes."""
        return bool(self._written_in_model)

    def run(self, *, repeats_stock: bool = False) -> dict[str, Any]:
        """The fields of the model's output. Its [batch, tokens, vocabulary] logits last until the next run.

        With `repeats_stock`, stock has just run the same step, and so the model's buffers have had their update.
        """
        assert self.graph
        with self.graph.undone(self._written_in_model) if repeats_stock else contextlib.nullcontext():
            joined = self.graph.replay()
        self._cache.length += self.inputs.layout.width
        return self.precedent.outputs.split(joined, self._cache)

    def verify(self, model: Model, inputs: Inputs, stock: Any, state: ModelState, *, checks_fusion: bool) -> None:
        """`inputs` have a snapshot of the cache, which is loaded, and `stock` is the real result of the step."""
        precedent, name = self.precedent, generation.result_name(stock)
        (logits,) = on_host_if_small(stock[name])
        if not logits.isfinite().any(-1).all() or logits.isnan().any():
            raise NotNow("its logits held NaN or inf")
        if generation.reads_outputs(model) and (extra := set(stock) - {name, *caches.KEYWORDS}):
            raise NotReplayable(f"its steps also return {min(extra)}")
        precedent.outputs = StepOutputs.of(stock)
        if self.graph is None:
            precedent.weights = state.guards.parameter_storages | set(map(storage_of, _quantized_parts(model)))
            precedent.precision = closeness.precision_of(model)
            precedent.repeats_layers &= not (state.runs_user_code or precedent.outputs.heads)  # Hooks collect those.
            self._record_first(model, inputs, stock, state, checks_fusion=checks_fusion)
            return
        # The same kernels run both ways, so anything that the graph froze shows, however little it moves the logits.
        runs = self._runs(model, inputs)
        try:
            replayed, self.replay_seconds = payoff.replay_seconds(self.graph.trial, self._device)
        except ConditionFailed as failure:
            raise NotReplayable(str(failure)) from None
        if not is_same(replayed, runs.fused()):
            raise NotReplayable(_DIFFERS)
        self.is_trusted = True

    def follow_precedent(
        self, model: Model, inputs: Inputs, state: ModelState, watch: Callable[[Callable[[], Any]], None]
    ) -> None:
        """`inputs` have the stock cache, which is loaded. `watch` makes a call, and guards the code that runs."""
        precedent, like = self.precedent, inputs[self.inputs.layout.cache_keyword]
        if precedent.needs_mask and not self._add_mask(model):
            raise NotNow("its step is unlike the earlier ones")
        runs = self._runs(model, inputs)
        if (noted := precedent.noted) is None:
            runs.fused(noted := Noted())
        graph = self._capture(runs, noted, state)
        if runs.plan.has_unseen_kernels or (graph.has_conditions and noted is precedent.noted):
            raise NotNow("its step is unlike the earlier ones")
        is_new_capacity = self._capacities not in precedent.capacities
        are_new_launches = (launches := tuple(runs.plan.launched)) not in precedent.launches
        if is_new_capacity or are_new_launches:
            self._cache.poison(POISON)
            runs.compare_static_cache()
        if are_new_launches:
            watch(lambda: runs.unfused(runs.skips))
            self._trial_with_poison(graph, like, like)
            runs.compare_fusion()
        self._accept(graph, runs, launches, state)
        self.is_trusted = True

    @property
    def _capacities(self) -> tuple[int, int]:
        return self._cache.layout.capacity, self._cache.layout.cross_capacity

    def _runs(self, model: Model, inputs: Inputs) -> StepRuns:
        self.inputs.load(inputs, self._cache.length, is_new_call=True)
        self.has_begun_recording = True
        runs = self._new_runs(model, inputs)
        runs.plan.barriers = self._barriers
        return runs

    def _new_runs(self, model: Model, inputs: Inputs) -> StepRuns:
        return StepRuns(model, inputs, self.inputs, self._cache, self.precedent)

    def _record_first(
        self, model: Model, inputs: Inputs, stock: Any, state: ModelState, *, checks_fusion: bool
    ) -> None:
        precedent, keyword = self.precedent, self.inputs.layout.cache_keyword
        try:
            runs, noted, eager = self._rehearse(model, inputs)
        except NotNow:
            raise
        except NotReplayable:
            if not self._add_mask(model):
                raise
            precedent.needs_mask = True
            runs, noted, eager = self._rehearse(model, inputs)
        while True:
            assumed = len(self._barriers), precedent.repeats_layers
            graph = self._capture(runs, noted, state)
            precedent.repeats_layers &= not runs.plan.has_unseen_kernels
            if assumed == (len(self._barriers), precedent.repeats_layers):
                break
            eager = runs.fused(noted := Noted(), poisons=True)  # that graph went past a kernel that no operator shows
        launches = tuple(runs.plan.launched)
        replayed = self._trial_with_poison(graph, inputs[keyword], stock[keyword])
        if not (is_same(replayed, eager) and is_same(graph.trial(), replayed)):
            raise NotReplayable(_DIFFERS)
        if precedent.fuses and checks_fusion:
            self._compare_with_stock(runs, replayed, precedent.outputs.joined(stock, self._cache.layout))
        self._accept(graph, runs, launches, state)
        precedent.noted = None if graph.has_conditions else noted
        self.can_be_followed = checks_fusion and not (state.runs_user_code or runs.plan.has_unseen_kernels)

    def _rehearse(self, model: Model, inputs: Inputs) -> tuple[StepRuns, Noted, Tensor]:
        """Runs the step's launches eagerly, as a capture needs, and shows that the cache's spare slots are hidden."""
        runs, noted = self._runs(model, inputs), Noted()
        self._cache.poison(POISON)
        eager = runs.fused(noted, poisons=True)
        self._cache.poison(POISON)
        runs.compare_static_cache()
        return runs, noted, eager

    def _add_mask(self, model: Model) -> bool:
        """Given no mask, some models hide nothing, not even spare slots. Returns whether there was none."""
        layout, names, capacity = self.inputs.layout, generation.names_of(model), self._cache.layout.capacity
        is_unmasked = names.mask not in self.inputs.tensors and names.tokens in self.inputs.tensors
        if not (is_unmasked and capacity and generation.takes(model.__class__, names.mask)):
            return False
        mask = Slot(names.mask, Role.MASK, (len(self.inputs.tensors[names.tokens]), capacity), torch.long)
        self.inputs = StaticInputs(replace(layout, slots=(*layout.slots, mask)), self._device)
        return True

    def _capture(self, runs: StepRuns, noted: Noted, state: ModelState) -> Graph[Tensor]:
        """Each launch asks for the next one's weights, so it is captured again if they came in another order."""
        expected, borrowed, precision = order_of(runs.plan.reads), state.guards.storages, self.precedent.precision
        for _ in range(2):
            graph = Graph(
                runs.whole_step, self._device, noted, mode=runs.fusing(), borrowed=borrowed, precision=precision
            )
            if order_of(runs.plan.reads) in (expected, []):
                break
        return graph

    def _trial_with_poison(self, graph: Graph[Tensor], before: caches.Cache, after: caches.Cache) -> Tensor:
        """The logits of a replay, which leaves zeros in the spare slots. The two are stock's cache around this step."""

        def require_token_stored() -> None:  # a lost write would show only in the next step's logits
            if self._cache.has_missed_step(before, after, POISON):
                raise NotReplayable("a replayed step does not store its token in the cache")

        self._cache.poison(POISON)
        replayed = graph.trial(require_token_stored)
        self._cache.poison(0)
        return replayed

    def _compare_with_stock(self, runs: StepRuns, replayed: Tensor, stock: Tensor) -> None:
        """The layers that a comparison leaves out are equal to others. Logits that are far off put that to the test."""
        error = closeness.error(replayed, stock)
        if closeness.is_within(error, 0.0, precision := closeness.coarsest(self.precedent.precision, replayed.dtype)):
            return
        runs.compare_fusion()
        is_far_off = not error <= _MOST_ROUNDINGS * torch.finfo(precision).eps
        if is_far_off and runs.skips and not is_same(runs.fused_layer_by_layer(), replayed):
            raise FusionDiffers(FUSION_DIFFERS)

    def _accept(self, graph: Graph[Tensor], runs: StepRuns, launches: tuple[Any, ...], state: ModelState) -> None:
        guards, precedent = state.guards, self.precedent
        state.depend_on(graph.storages)
        written = set(map(storage_of, graph.written))
        if not written.isdisjoint(precedent.weights):
            raise NotReplayable("its steps change its weights")
        self._written_in_model = written.intersection([*guards.storages, *guards.loose_storages()])
        self.graph = graph
        precedent.capacities.add(self._capacities)
        precedent.launches.add(launches)
        if runs.plan.reads and order_of(runs.plan.reads) != order_of(precedent.reads):
            precedent.reads = [[(unowned(x), size) for x, size in reads] for reads in runs.plan.reads]

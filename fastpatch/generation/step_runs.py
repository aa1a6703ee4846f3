"""The ways to run one decode step, and the comparisons among them. Every run is undone."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from fastpatch.compat import caches, experts, portable
from fastpatch.compat.generation import Inputs, Model
from fastpatch.compat.twins import twin_of
from fastpatch.generation.inputs import StaticInputs
from fastpatch.generation.lengths import StaticLengths
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.state.adapter import Cursor
from fastpatch.generation.state.cache import StaticCache
from fastpatch.graphs.capture import Mode, reference, trial
from fastpatch.graphs.closeness import is_close, is_same
from fastpatch.graphs.exact import exact_sums, precise_rows
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.host_reads import Noted
from fastpatch.graphs.layers import Skips, shortened
from fastpatch.patching import limits
from fastpatch.programs.decode.plan import Plan
from fastpatch.programs.decode.tracer import fused, limited_to, running
from fastpatch.programs.draft import Draft
from fastpatch.programs.program import Program
from fastpatch.sparse.attention import sharing_selections
from fastpatch.sparse.rule import plans_of

FUSION_DIFFERS = "its decode kernels gave other logits than the unfused step"
POISON = 1e4  # zero times this is zero, and no other weight on it can go unseen


class FusionDiffers(NotNow):
    """The fused step has missed the rule for closeness, against the step that stock's operators compute."""


class StepRuns:
    """`inputs` are those of a real step, with a stock cache whose state the static `cache` holds too.

    A comparison is first made on the shortened model, which leaves out the layers that the last whole run has shown to
    be equal to others. Only if that fails does the whole model decide.
    """

    def __init__(
        self, model: Model, inputs: Inputs, static: StaticInputs, cache: StaticCache, precedent: Precedent
    ) -> None:
        self.static, self._inputs, self._cache, self._precedent = static, inputs, cache, precedent
        self._device, self._keyword = cache.position.device, static.layout.cache_keyword
        self._stock = self._ours = portable.without_flash_attention(model)
        if precedent.fuses:
            is_chosen = functools.partial(limits.allows, kind="mlp")
            in_place = experts.reading_in_place(self._stock, is_chosen, precedent.agreeing_experts)
            is_mixed = limits.has_mixed_kinds(in_place)
            self._ours = limits.add_switches(twin_of(in_place), limited_to) if is_mixed else in_place
        chosen = limits.kinds_of(model) if precedent.fuses else frozenset()
        self.plan = Plan(precedent.weights, self._device, [*precedent.reads], kinds=chosen)
        self.skips: Skips = {}

    def _on_static_cache(self, model: Model) -> Tensor:
        position, width = self._cache.position, self.static.layout.width
        cursor = Cursor(position, position + width)
        inputs, lengths = self.static.at(cursor), StaticLengths(cursor, width, self._cache.layout.capacity)
        with self._cache.bound(self._inputs[self._keyword], cursor) as cache, lengths:
            logits = self._result_of(model(**inputs, **{self._keyword: cache}))
        position.copy_(cursor.end)
        return logits

    def _result_of(self, output: object) -> Tensor:
        return self._precedent.outputs.joined(output, self._cache.layout)

    def whole_step(self) -> Tensor:
        """What a graph holds. It must run under `fusing`."""
        if not self._precedent.repeats_layers:
            self.skips = {}
            return self._on_static_cache(self._ours)
        call, self.skips = self._precedent.layers.for_one_run()
        return self._on_static_cache(shortened(self._ours, {}, call))

    def fusing(self, *, poisons: bool = False) -> Mode:
        return functools.partial(fused, self.plan, poisons=poisons)

    def fused(self, noted: Noted | None = None, *, poisons: bool = False) -> Tensor:
        """The logits of the graph's launches, run eagerly."""
        return trial(self.whole_step, self._device, self.fusing(poisons=poisons), noted)

    def _fused_part(self, skips: Skips, *, repeats_layers: bool) -> Tensor:
        """It leaves the plan as the last whole run has left it."""
        layers = self._precedent.layers
        call = layers.for_one_run(shares_programs=repeats_layers)[0] if self._precedent.repeats_layers else None
        step = functools.partial(self._on_static_cache, shortened(self._ours, skips, call))
        return trial(step, self._device, functools.partial(fused, self.plan.for_another_function(), poisons=True))

    def fused_layer_by_layer(self) -> Tensor:
        """Like `fused`, with the Python of every layer."""
        return self._fused_part({}, repeats_layers=False)

    def program(self) -> Program:
        """For printing: all the launches of the step, but for those of the layers that the last whole run skipped."""
        call, draft = self._precedent.layers.for_one_run(shares_programs=False)[0], Draft([])

        def step() -> Tensor:
            running().backlog.draft = draft
            return self._on_static_cache(shortened(self._ours, self.skips, call))

        trial(step, self._device, functools.partial(fused, self.plan.for_another_function()))
        return draft.finish(None)

    def unfused(self, skips: Skips, mode: Mode = contextlib.nullcontext, model: Model | None = None) -> Tensor:
        """The step on stock's cache."""
        short = shortened(model or self._stock, skips)

        def step() -> Tensor:
            cache = caches.independent_copy(self._inputs[self._keyword])
            return self._result_of(short(**self._inputs | {self._keyword: cache}))

        return reference(step, self._device, mode)

    def _on_the_shortest_model(self, compare: Callable[[Skips], None]) -> None:
        if self.skips:
            with contextlib.suppress(NotReplayable):
                return compare(self.skips)
        compare({})

    def compare_static_cache(self) -> None:
        """The cache's spare slots must hold POISON. Attention is exact on both sides, so the bits must be equal."""

        def compare(skips: Skips) -> None:
            selections: list[Tensor] = []
            with sharing_selections(selections, follows=False):
                expected = self.unfused(skips, exact_sums)
            step = functools.partial(self._on_static_cache, shortened(self._stock, skips))
            with sharing_selections(selections, follows=True):
                if not is_same(trial(step, self._device, exact_sums), expected):
                    raise NotReplayable("a static cache changes its logits")

        self._on_the_shortest_model(compare)

    def compare_fusion(self) -> None:
        """Holds the fused logits to the rule for closeness.

        Rounding may tip a choice of experts, or of sparse attention's blocks, which moves the logits far more than
        rounding does. So a model that makes such choices gets a second comparison, in which all runs choose alike.
        """
        precision, repeats_layers = self._precedent.precision, self._precedent.repeats_layers

        def compare(skips: Skips) -> None:
            ours, stock = self._fused_part(skips, repeats_layers=repeats_layers), self.unfused(skips)
            if is_close(ours, stock, precision, lambda: self.unfused(skips, precise_rows)):
                return
            routed = experts.reading_in_place(self._stock, lambda _: False, {})
            if routed is self._stock and not plans_of(routed):
                raise FusionDiffers(FUSION_DIFFERS)
            selections: list[Tensor] = []
            routes: list[tuple[Tensor, Tensor]] = []

            @contextlib.contextmanager
            def sharing(*, follows: bool) -> Iterator[None]:
                with sharing_selections(selections, follows), experts.sharing_routes(routes, follows):
                    yield

            # The choices are shared in Python, which a repeated layer would skip.
            is_repeated_alike = not repeats_layers or is_same(self._fused_part(skips, repeats_layers=False), ours)
            with sharing(follows=False):
                stock = self.unfused(skips, model=routed)
            with sharing(follows=True):
                ours = self._fused_part(skips, repeats_layers=False)
            with sharing(follows=True):
                if not (
                    is_repeated_alike
                    and is_close(ours, stock, precision, lambda: self.unfused(skips, precise_rows, routed))
                ):
                    raise FusionDiffers(FUSION_DIFFERS)

        self._on_the_shortest_model(compare)

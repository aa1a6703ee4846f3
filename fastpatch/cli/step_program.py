"""Traces a decode step of a model with random weights, for `inspect --program`."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

from fastpatch.cli import capacity, inputs
from fastpatch.compat import caches
from fastpatch.generation.inputs import StaticInputs, layout_of
from fastpatch.generation.outputs import StepOutputs
from fastpatch.generation.precedent import Precedent
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step_runs import StepRuns
from fastpatch.graphs.capture import capture_context
from fastpatch.graphs.failures import NotReplayable, explained
from fastpatch.ops.core.operands import storage_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS = 8
_OPTIONS: Any = {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "decoder_start_token_id": 0}


class _Found(Exception):
    pass


def _inputs_of_a_step(model: PreTrainedModel) -> dict[str, Any]:
    """Those that `generate` gives the model after the prompt."""
    calls: list[dict[str, Any]] = []

    def note(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        calls.append(kwargs)
        if len(calls) == 2:
            raise _Found

    prompt = inputs.of_tokens(inputs.random_tokens(capacity.vocabulary(model), 1, _TOKENS)).inputs
    with model.register_forward_pre_hook(note, with_kwargs=True), explained(), contextlib.suppress(_Found):
        model.generate(**inputs.placed(prompt, model), **_OPTIONS)
    return calls[-1]


def _listing(model: PreTrainedModel, given: dict[str, Any]) -> str:
    if not (keyword := caches.keyword_in(given)):
        raise NotReplayable("its steps have no cache")
    options: Any = {"position_limits": (), "pads_cross": False, "sparse_from": math.inf, "beams": 1}
    cache = static_cache.StaticCache(static_cache.layout_of(given[keyword], new_tokens=1, **options), model.device)
    cache.load(given[keyword], None)
    static = StaticInputs(layout_of(model, given, cache.layout, cache.length), model.device)
    static.load(given, cache.length, is_new_call=True)
    weights = frozenset(map(storage_of, model.parameters()))
    precedent = Precedent(fuses=True, repeats_layers=True, weights=weights)
    precedent.outputs = StepOutputs(dict, "logits", columns=0, heads={})
    runs = StepRuns(model, given, static, cache, precedent)
    runs.fused()
    lines = [line for line in str(runs.program()).splitlines() if not line.startswith("check(")]
    return "\n".join(lines + [f"({len(runs.skips)} more layers repeat these launches)"] * bool(runs.skips))


def listing(model: PreTrainedModel) -> str | None:
    """The launches of one token's step, or why there are none. None for a model that does not generate from text."""
    if not (model.can_generate() and capacity.runs_on_text_alone(model)):
        return None
    try:
        given = _inputs_of_a_step(model)
        with capture_context(model.device):
            return _listing(model, given)
    except NotReplayable as failure:
        return f"no program, as {failure}"

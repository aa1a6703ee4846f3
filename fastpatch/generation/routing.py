"""Has transformers prepare a generate call, and hands it our loop through `custom_generate`."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, drafting, generation, processors
from fastpatch.compat.generation import BEAMS, DRAFTS, SAMPLING, Config, Inputs, Model
from fastpatch.generation.decoder import ModelDecoder
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.loops.beams import beam_search
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.drafts import check_drafts
from fastpatch.generation.loops.sampling import sample
from fastpatch.generation.named_adapters import NOT_IN_PAGES, NamedAdapters
from fastpatch.generation.obstacles import OBSERVED, is_observed
from fastpatch.generation.paged.decoder import PagedDecoder
from fastpatch.generation.paged.forms import form_of
from fastpatch.generation.paged.scheduler import Scheduler, scheduler_for
from fastpatch.generation.paged.serving import serve
from fastpatch.generation.session import Session
from fastpatch.graphs import memory
from fastpatch.graphs.outcome import Outcome
from fastpatch.graphs.recording import device_obstacle

_HELPERS = ("streamer", "tokenizer", "assistant_model")  # generate passes these to its own loops alone


def generate(
    model: Model,
    graphs: DecodeGraphs,
    outcome: Outcome,
    args: tuple[Any, ...],
    kwargs: Inputs,
    adapters: NamedAdapters | None = None,
) -> Any:
    """With `adapters`, the model is a twin that has been given their names."""
    stock: Callable[..., Any] = type(model).generate
    args, kwargs = generation.by_name(model, args, kwargs)
    if reason := why_stock(model, args, kwargs):
        outcome.reason = reason
        return stock(model, *args, **kwargs)
    loop = _Loop(model, graphs, outcome, kwargs, adapters)
    kwargs = _with_stop_strings(model, kwargs) | {"custom_generate": loop}
    had_idle_graphs = memory.trim(model.device)  # a forward that runs out of memory drops them before we hear of it
    try:
        graphs.arrivals.add(loop)
        return stock(model, *args, **kwargs)
    except torch.OutOfMemoryError:
        if not ((memory.evict(model.device) or had_idle_graphs) and loop.can_start_again):
            raise
    finally:
        graphs.arrivals.discard(loop)
    gc.collect()  # the failure's frames may hold memory in a cycle
    if loop.was_called:  # so generate has given the streamer the prompt, and our loop gives it the rest
        kwargs.pop("streamer", None)
    return stock(model, *args, **kwargs)


def why_stock(model: Model, args: tuple[Any, ...], kwargs: Inputs) -> str | None:
    """Why the whole call is left to transformers, if it is."""
    if obstacle := device_obstacle(model.device):
        return obstacle
    if missing := generation.missing_internal():
        return f"this transformers has no {missing}"
    if replaced := generation.replaced_loop():
        return f"transformers' {replaced} has been replaced"
    if not generation.takes_a_loop(model.__class__) or kwargs.get("custom_generate") is not None:
        return "the call has a generate function of its own"
    if len(args) > 1:
        return "the call passes arguments by position that its generate does not name"
    if is_observed(with_gradients=False):
        return OBSERVED
    config = generation.preview(model, kwargs)
    if not generation.loop_for(config, None) or config.token_healing or config.cache_implementation == "paged":
        return "its kind of decoding has no loop of ours"
    if kwargs.get("assistant_tokenizer") is not None:
        return "its assistant has another tokenizer"
    if config.stop_strings is not None and kwargs.get("tokenizer") is None:
        return "its stop strings have no tokenizer"
    if generation.is_synchronised(model, kwargs.get("synced_gpus")):
        return "the call is synchronised across GPUs"
    return None


def _with_stop_strings(model: Model, kwargs: Inputs) -> Inputs:
    """generate needs the tokenizer to make their criterion, and drops it for a custom loop."""
    if kwargs.get("tokenizer") is None or (strings := generation.preview(model, kwargs).stop_strings) is None:
        return kwargs
    criteria = generation.with_stop_strings(kwargs.get("stopping_criteria"), kwargs["tokenizer"], strings)
    kwargs = kwargs | {"stopping_criteria": criteria}
    if "stop_strings" in kwargs or model.generation_config.stop_strings is not None:
        return kwargs | {"stop_strings": None}
    config = copy.copy(kwargs["generation_config"])
    config.stop_strings = None
    return kwargs | {"generation_config": config}


class _Loop:
    """What generate calls in place of its own loop. A model such as Whisper calls it once for each segment."""

    def __init__(
        self, model: Model, graphs: DecodeGraphs, outcome: Outcome, kwargs: Inputs, adapters: NamedAdapters | None
    ) -> None:
        self._model, self._graphs, self._outcome = model, graphs, outcome
        self._original = adapters.model if adapters else model
        self._names: list[str] | None = adapters.names if adapters else None
        self._helpers = {name: kwargs[name] for name in _HELPERS if kwargs.get(name) is not None}
        self._is_given_a_cache = caches.keyword_in(kwargs) is not None
        # Until the first prompt has run, nothing has been drawn, or written to a cache that the caller keeps.
        self.can_start_again = not self._is_given_a_cache
        self.was_called = False
        # A streamer may change these between two steps, even if they are of classes that we know.
        self._has_own_objects = any(kwargs.get(name) for name in ("logits_processor", "stopping_criteria"))

    def __call__(
        self,
        model: Model,
        input_ids: Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Config,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> Any:
        config, helpers = generation_config, self._helpers | {"inputs_tensor": inputs_tensor}
        loop = generation.loop_for(config, helpers.get("assistant_model"))
        assert loop
        generation.check_mode(model, config, helpers)
        call = Call(input_ids, logits_processor, stopping_criteria, config, self._helpers.get("streamer"))
        self.was_called = True

        reason, drafter = self._why_stock_loop(model, loop, call, model_kwargs), None
        if loop == DRAFTS and not reason:
            drafter = drafting.drafter_for(model, input_ids, config, logits_processor, helpers, model_kwargs)
            reason = None if drafter else "its kind of assisted decoding has no loop of ours"
        if reason:
            self._graphs.arrivals.discard(self)
            self._outcome.reason, self.can_start_again = reason, False
            arguments = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
            arguments |= {"generation_config": config, **model_kwargs}
            return generation.run_stock_loop(model, loop, input_ids, helpers, arguments)

        # A returned cache has keys for padding and for rows that have stopped, which pages do not keep.
        is_seen = self._is_given_a_cache or (config.return_dict_in_generate and len(input_ids) > 1)
        if not (drafter or is_seen or config.output_attentions) and (
            form := form_of(model, input_ids, config, model_kwargs, self._names)
        ):
            scheduler = (scheduler_for if loop == SAMPLING else Scheduler)(self._original, self._graphs, form)
            with scheduler.joined(self):
                return self._decode_in_pages(scheduler, loop, call, model_kwargs)
        self._graphs.arrivals.discard(self)
        beams = config.num_beams if loop == BEAMS and not self._is_given_a_cache else 1
        session = Session(model, self._graphs, self._outcome, beams=beams)
        if self._names is not None:
            session.refuse(NOT_IN_PAGES)
        decoder = ModelDecoder(model, call, model_kwargs, session, is_given_a_cache=self._is_given_a_cache)
        return self._decode(decoder, loop, call, drafter)

    def _decode_in_pages(self, scheduler: Scheduler, loop: str, call: Call, model_kwargs: Inputs) -> Any:
        if scheduler.is_shared and not (self._has_own_objects or call.config.return_dict_in_generate):
            length, could_start_again, self.can_start_again = call.input_ids.shape[1], self.can_start_again, False
            call, is_done = serve(scheduler, call, model_kwargs, self._outcome, self._names)
            if is_done:
                return call.input_ids
            self.can_start_again = could_start_again and call.input_ids.shape[1] == length
            model_kwargs = generation.resized(self._model, model_kwargs, call.input_ids.shape[1] - length)
        decoder = PagedDecoder(self._model, call, model_kwargs, scheduler, self._outcome, self._names)
        return self._decode(decoder, loop, call, None)

    def _decode(self, decoder: ModelDecoder, loop: str, call: Call, drafter: Any) -> Any:
        """What generate returns."""
        model, config = self._model, call.config
        try:
            with decoder:
                if drafter:
                    self.can_start_again = False
                    result = check_drafts(decoder, call, drafter, frozenset(processors.special_tokens(config, "eos")))
                else:
                    result = (sample if loop == SAMPLING else beam_search)(decoder, call)
        finally:
            self.can_start_again &= not decoder.has_begun
        if not config.return_dict_in_generate:
            return result.sequences
        model_kwargs, steps = decoder.model_kwargs, decoder.attentions
        attentions = generation.attention_fields(model, model_kwargs, steps) if steps else {}
        return generation.output(model, loop, model_kwargs, **vars(result), **attentions)

    def _why_stock_loop(self, model: Model, loop: str, call: Call, model_kwargs: Inputs) -> str | None:
        config, keyword = call.config, caches.keyword_in(model_kwargs)
        if model is not self._model or generation.has_own_loop(model, loop):
            return "the model has a decoding loop of its own"
        if picker := generation.replaced_picker():
            return f"{picker} has been replaced"
        if config.output_hidden_states or (config.output_attentions and loop == DRAFTS):
            return f"{'hidden states' if config.output_hidden_states else 'the attentions of drafts'} were asked for"
        if keyword and (oddity := caches.oddity(model_kwargs[keyword])):
            return f"its cache {oddity}"
        if loop == BEAMS and not keyword:
            return "it keeps no cache" if not config.use_cache else "it makes a cache of its own"
        if loop == DRAFTS and len(call.input_ids) > 1:
            return "assisted decoding takes one row"
        if loop == DRAFTS and not (
            keyword
            and caches.can_crop_anywhere(model_kwargs[keyword])
            and not caches.is_users(model_kwargs[keyword])
            and generation.is_fed_plainly(model, model_kwargs)
        ):
            return "a draft cannot be rolled back in its cache"
        return None

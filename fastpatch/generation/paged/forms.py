"""Which calls may decode in pages, and what those that share their steps have in common."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, generation
from fastpatch.compat.caches import Cache
from fastpatch.compat.generation import Config, Inputs, Model
from fastpatch.graphs.capture import autocast_dtype
from fastpatch.graphs.recording import side_stream

TOKENS, POSITIONS, MASK = generation.Names("input_ids", "position_ids", "attention_mask")
_LONGEST_ROW = 2**20
# A page has room for every layer, also once its tokens have left a layer's window. This bounds what that wastes.
_MOST_WINDOWS, _LONGEST_WITH_ANY_WINDOW = 2, 2048


@dataclass(frozen=True)
class CallForm:
    """All that a call gives its model, but for its rows. Calls of equal forms can share their steps."""

    cache_keyword: str
    settings: tuple[tuple[str, Any], ...]
    windows: tuple[int | None, ...]  # of the cache's layers
    autocast: torch.dtype | None
    stream: torch.cuda.Stream | None  # None for the default one
    prompt_chunk: int | None
    names_adapters: bool  # one for each row
    limit: int  # the most tokens and positions of a row in pages
    empty_cache: Cache = field(compare=False)
    config: Config = field(compare=False)

    def inputs(self, positions: Tensor, mask: Tensor, cache: Cache) -> Inputs:
        """The arguments of the model that generate keeps beside the text."""
        return dict(self.settings) | {POSITIONS: positions, MASK: mask, self.cache_keyword: cache}

    def new_cache(self) -> Cache:
        return caches.shallow_copy(self.empty_cache)


def _given(inputs: Inputs) -> Inputs:
    return {name: x for name, x in inputs.items() if x is not None and not (type(x) is dict and not x)}


def has_only_text(form: CallForm, model_kwargs: Inputs) -> bool:
    """Whether the prompt has no inputs that the steps lack, as an image is."""
    return _given(model_kwargs).keys() <= {POSITIONS, MASK, form.cache_keyword, *dict(form.settings)}


def form_of(
    model: Model, input_ids: Tensor, config: Config, model_kwargs: Inputs, names: list[str] | None = None
) -> CallForm | None:
    """None unless the steps are given only tokens, their positions, a padding mask and a cache of keys."""
    if names is not None and len(names) != len(input_ids):
        return None
    keyword, device, cls = caches.keyword_in(model_kwargs), model.device, model.__class__
    if not keyword or model.config.is_encoder_decoder or config.is_assistant or not model_kwargs.get("use_cache"):
        return None
    cache, positions, mask = model_kwargs[keyword], model_kwargs.get(POSITIONS), model_kwargs.get(MASK)
    for x in input_ids, positions, input_ids if mask is None else mask:
        if type(x) is not Tensor or x.device != device or x.dim() != 2 or x.is_floating_point() or not x.numel():
            return None
        if x.shape[1] != input_ids.shape[1] or len(x) not in (1 if x is positions else None, len(input_ids)):
            return None
    if caches.is_paired(cache) or not (caches.can_crop_anywhere(cache) and caches.is_known_and_empty(cache)):
        return None
    if not (generation.takes(cls, MASK) and generation.feeds_all_steps_alike(model)):
        return None
    rest = _given(generation.step_inputs(model, input_ids, 1, model_kwargs))
    if rest.pop(keyword, None) is not cache or (MASK in rest) != (mask is not None) or POSITIONS not in rest:
        return None
    rest = {name: x for name, x in rest.items() if name not in (TOKENS, POSITIONS, MASK)}
    if not all(isinstance(x, bool | int | float | str) for x in rest.values()):
        return None
    windows = tuple(map(caches.window_of, cache.layers))
    limits = (max(_MOST_WINDOWS * window, _LONGEST_WITH_ANY_WINDOW) for window in windows if window)
    return CallForm(
        cache_keyword=keyword,
        settings=tuple(sorted(rest.items())),
        windows=windows,
        autocast=autocast_dtype(device),
        prompt_chunk=config.prefill_chunk_size,
        names_adapters=names is not None,
        limit=min([_LONGEST_ROW, *limits, *generation.position_limits(model)]),
        empty_cache=caches.shallow_copy(cache),
        config=config,
        stream=side_stream(device),
    )

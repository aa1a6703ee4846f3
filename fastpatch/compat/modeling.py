"""All that we take from transformers' internals, and all that differs between its versions.

transformers is imported on use: that takes seconds, which users of the modules alone should not pay.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

# Globals of every modelling file.
ATTENTION_TABLE, EAGER_ATTENTION = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"

CACHE_KEYWORDS = ("past_key_values", "cache")  # renamed after 5.17
T5_STACK_ARGUMENTS = frozenset(
    "input_ids inputs_embeds attention_mask encoder_hidden_states encoder_attention_mask use_cache cache_position "  # noqa: SIM905
    "return_dict output_attentions output_hidden_states num_items_in_batch".split()
).union(CACHE_KEYWORDS)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing: what was never imported has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_model(module: Any) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_layer(module: Any) -> bool:
    return _is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


@functools.cache
def attention_table() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


@functools.cache
def stock_sdpa() -> Callable[..., Any]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward


def eager_copy(config: Any) -> Any:
    config = copy.copy(config)
    config._attn_implementation_internal = "eager"  # the public setter would reach shared sub-configs
    return config


def has_window(config: Any, layer: int) -> bool:
    """Whether a layer sees less than the whole text, by the settings that a cache goes by."""
    if kinds := getattr(config, "layer_types", None):
        return layer < len(kinds) and any(word in kinds[layer] for word in ("sliding", "chunked"))
    return any(getattr(config, name, None) is not None for name in ("sliding_window", "attention_chunk_size"))


def encoder_output(hidden_states: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=hidden_states)


def cache_among(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None), None)


def holds_just_the_past(cache: Any) -> bool:
    """Whether the keys that a cache returns are all the tokens so far, with no window and no spare room."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

    if type(cache) is EncoderDecoderCache:
        return holds_just_the_past(cache.self_attention_cache) and holds_just_the_past(cache.cross_attention_cache)
    return cache is None or (type(cache) is DynamicCache and all(type(part) is DynamicLayer for part in cache.layers))


def new_cache() -> Any:
    from transformers.cache_utils import DynamicCache, EncoderDecoderCache

    return EncoderDecoderCache(DynamicCache(), DynamicCache())


def cached_tensors(cache: Any) -> list[Any]:
    """Of an encoder-decoder cache, or None: all that a later step would reuse."""
    if cache is None:
        return []
    crossed = [layer for index, layer in enumerate(cache.cross_attention_cache.layers) if cache.is_updated.get(index)]
    layers = *cache.self_attention_cache.layers, *crossed
    return [tensor for layer in layers if layer.get_seq_length() for tensor in (layer.keys, layer.values)]


def is_unfilled(cache: Any, layer: int) -> bool:
    """Whether this is an encoder-decoder cache that holds nothing for the layer."""
    is_paired = hasattr(cache, "cross_attention_cache")
    return is_paired and not (
        cache.is_updated.get(layer) or cache.get_seq_length(layer) or cache.cross_attention_cache.get_seq_length(layer)
    )


def fill(cache: Any, layer: int, keys: Any, values: Any, is_cross: bool) -> None:
    (cache.cross_attention_cache if is_cross else cache.self_attention_cache).update(keys, values, layer)
    if is_cross:
        cache.is_updated[layer] = True


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Whether this is a hook that one output_hidden_states=True call leaves on a model for good."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_idle(recorder: Any) -> bool:
    """Whether the running call did not ask for what this output recorder collects."""
    from transformers.utils.output_capturing import _active_collector

    key = recorder.__closure__[recorder.__code__.co_freevars.index("key")].cell_contents
    return key not in (_active_collector.get() or ())

"""What patching takes from transformers' internals, and all that differs between its versions.

transformers is imported on use: that takes seconds, which users of the modules alone should not pay. A feature asks
`lacks` for the internals that it needs before it starts, and stands down with the answer.
"""

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

# Globals of every modelling file.
ATTENTION_TABLE, EAGER_ATTENTION = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"

# Internals, as "module:attribute".
_TABLE = f"transformers.modeling_utils:{ATTENTION_TABLE}"
_SDPA_HOME = "transformers.integrations.sdpa_attention"
_SDPA, _SDPA_HELPERS = f"{_SDPA_HOME}:sdpa_attention_forward", ("repeat_kv", "pack_gqa", "create_position_bias_mask")
_COLLECTOR = "transformers.utils.output_capturing:_active_collector"
_CACHES = tuple(f"transformers.cache_utils:{x}" for x in ("DynamicCache", "DynamicLayer", "EncoderDecoderCache"))
ATTENTION_INTERFACE = (f"{_TABLE}.get_interface", _SDPA, "transformers:PreTrainedConfig._attn_implementation")

# Python modules whose code wraps or serves a forward, and does none of a model's maths.
PLUMBING = (
    "kernels.",
    "transformers.cache_utils",
    "transformers.configuration_utils",
    "transformers.integrations.heterogeneity.",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.utils.",
)
_CHECKPOINT = "_gradient_checkpointing_func"
LAYER_INDEX = "layer_idx"  # picks a layer's part of the cache
FREE_SETTINGS = frozenset({"_attn_implementation"})  # which the patches read afresh on each call
CACHE_KEYWORDS = ("past_key_values", "cache")  # renamed after 5.17
LONGEST_TEXTS = ("max_length_q", "max_length_k")  # come with packed texts, and only flash attention reads them
T5_STACK_ARGUMENTS = frozenset(
    "input_ids inputs_embeds attention_mask encoder_hidden_states encoder_attention_mask use_cache cache_position "  # noqa: SIM905
    "return_dict output_attentions output_hidden_states num_items_in_batch".split()
).union(CACHE_KEYWORDS)


@functools.cache
def _find(internal: str) -> Any:
    """The internal with this name, or None if it is gone."""
    module, _, path = internal.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def lacks(*internals: str) -> str | None:
    """The reason to stand down, if this transformers lacks one of these."""
    gone = next((internal for internal in internals if _find(internal) is None), None)
    return gone and f"this version of transformers has no {gone.partition(':')[2]}"


def lacks_cache_layout() -> str | None:
    """The reason to stand down, if an encoder-decoder cache is not laid out as the functions here expect."""
    if lack := lacks(*_CACHES):
        return lack
    plain, _, paired = map(_find, _CACHES)
    cache = paired(plain(), plain())
    for path in ("is_updated", "self_attention_cache.layers", "cross_attention_cache.layers"):
        if functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), cache) is None:
            return f"this version of transformers has no {type(cache).__name__}.{path}"
    return None


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing: what was never imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model(module: object) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def parameter_names(model_class: type[nn.Module]) -> Sequence[str]:
    """Those of its forward, without `self`."""
    return _parameter_names_of(model_class.forward)


@functools.lru_cache(256)
def _parameter_names_of(method: Callable[..., Any]) -> Sequence[str]:
    return tuple(inspect.signature(method).parameters)[1:]


def is_layer(module: object) -> bool:
    return _is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


def is_config(value: object) -> bool:
    return _is_instance(value, "transformers.configuration_utils", "PreTrainedConfig")


def is_output(value: object) -> bool:
    return _is_instance(value, "transformers.utils.generic", "ModelOutput")


def returns_inner_states(model: nn.Module, arguments: dict[str, Any]) -> bool:
    """Whether a call returns its layers' hidden states or attention weights."""
    names = "output_hidden_states", "output_attentions"
    config = getattr(model, "config", None)
    return any(getattr(config, name, False) if arguments.get(name) is None else arguments[name] for name in names)


def prepare_subclass(cls: type) -> None:
    """Runs transformers' own __init_subclass__, which puts gradient checkpointing around a layer's forward."""
    for base in cls.__mro__[1:]:
        if base.__module__.startswith("transformers.") and (hook := vars(base).get("__init_subclass__")):
            hook.__func__(cls)
            return


def attention_table() -> Any:
    """transformers' table of attention functions, or None if it is gone."""
    return _find(_TABLE)


def stock_sdpa() -> Callable[..., Any]:
    return _find(_SDPA)


def sdpa_helpers() -> list[Any]:
    """The functions with which transformers' SDPA function prepares its operands, as they are now."""
    home = sys.modules.get(_SDPA_HOME)
    return [] if home is None else list(map(vars(home).get, _SDPA_HELPERS))


def attention_implementation(module: nn.Module) -> str | None:
    """The name of the attention function that a module's config asks for, such as "sdpa"."""
    return module.config._attn_implementation  # type: ignore[union-attr, return-value]


def eager_copy(config: Any) -> Any:
    """A shallow copy of a config that asks for eager attention."""
    config = copy.copy(config)
    config._attn_implementation_internal = "eager"  # the public setter would reach shared sub-configs
    return config


def has_window(config: Any, layer: int) -> bool:
    """Whether a layer sees less than the whole text, by the settings that a cache goes by."""
    if kinds := getattr(config, "layer_types", None):
        return layer < len(kinds) and any(word in kinds[layer] for word in ("sliding", "chunked"))
    return any(getattr(config, name, None) is not None for name in ("sliding_window", "attention_chunk_size"))


def cache_among(arguments: dict[str, Any]) -> Any:
    """The cache in a call's keywords, or None."""
    return next((arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None), None)


def holds_just_the_past(cache: Any) -> bool:
    """Whether the keys that a cache returns are all the tokens so far, with no window and no spare room."""
    plain, growing, paired = map(_find, _CACHES)
    if type(cache) is paired:
        return holds_just_the_past(cache.self_attention_cache) and holds_just_the_past(cache.cross_attention_cache)
    return cache is None or (type(cache) is plain and all(type(part) is growing for part in cache.layers))


def may_draw(module: nn.Module) -> bool:
    """Whether a module is in training mode with a rate of dropout or of noise, under the names that libraries use."""
    if not module.training:
        return False
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    rates = (x for name, x in vars(module).items() if any(word in name for word in ("drop", "jitter", "noise")))
    return any(type(rate) is float and rate > 0 for rate in rates)


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Whether this is a hook that one output_hidden_states=True call leaves on a model for good."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def only_asks_for_gradients(hook: Callable[..., Any]) -> bool:
    """Whether this is the hook that gradient checkpointing puts on the embeddings, to have their output need one."""
    name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return name == ("transformers.modeling_utils", "make_inputs_require_grads")


def may_be_collecting() -> bool:
    """Whether a running call may be gathering its layers' outputs through the output recorders."""
    collector = _find(_COLLECTOR)
    return collector is None or bool(collector.get())


def is_idle(recorder: Any) -> bool:
    """Whether the running call is known not to ask for what this output recorder collects."""
    collector, variables = _find(_COLLECTOR), getattr(getattr(recorder, "__code__", None), "co_freevars", ())
    if collector is None or "key" not in variables:
        return False
    return recorder.__closure__[variables.index("key")].cell_contents not in (collector.get() or ())


def unread_attribute(module: nn.Module) -> str:
    """One that no layer's own code reads: what a layer of PEFT's was built with, or else the checkpoint around it."""
    return "kwargs" if type(module).__module__.startswith("peft.") else _CHECKPOINT


def trust_recomputation(module: nn.Module) -> None:
    """Stops a module's checkpoint from comparing the devices and shapes of what its two runs save."""
    if (
        type(checkpoint := vars(module).get(_CHECKPOINT)) is functools.partial
        and "use_reentrant" in checkpoint.keywords
    ):
        vars(module)[_CHECKPOINT] = functools.partial(checkpoint, determinism_check="none")

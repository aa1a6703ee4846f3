"""What we rely on in transformers' generate: how it calls a loop, and how a loop feeds the model."""

import contextlib
import copy
import functools
import inspect
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from fastpatch.compat import caches, modeling
from fastpatch.compat.replaced import is_replaced

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel
else:
    GenerationConfig = PreTrainedModel = object  # importing transformers takes seconds

Model: TypeAlias = PreTrainedModel
Config: TypeAlias = GenerationConfig
Inputs: TypeAlias = dict[str, Any]

# transformers' loop for each mode that we have one for.
SAMPLING, BEAMS, DRAFTS = "_sample", "_beam_search", "_assisted_decoding"
_LOOPS = {
    **dict.fromkeys(("greedy_search", "sample"), SAMPLING),
    **dict.fromkeys(("beam_search", "beam_sample"), BEAMS),
    "assisted_generation": DRAFTS,
}
_MODE_SETTINGS = (
    *("constraints", "force_words_ids", "num_beams", "num_beam_groups", "do_sample", "penalty_alpha", "dola_layers"),
    *("token_healing", "stop_strings", "cache_implementation"),
)
_FEEDING = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
SEE_THE_CACHE = (*_FEEDING, "_prefill")  # the methods that our loops call with it
# The methods that each of our loops stands in for, beside transformers' loop itself.
_PARTS = {
    SAMPLING: ("_has_unfinished_sequences",),
    DRAFTS: ("_has_unfinished_sequences",),
    BEAMS: (
        *("_has_unfinished_sequences", "_beam_search_has_unfinished_sequences", "_check_early_stop_heuristic"),
        *("_get_top_k_continuations", "_get_running_beams_for_next_iteration", "_update_finished_beams"),
        *("_gather_beams", "_flatten_beam_dim", "_unflatten_beam_dim"),
    ),
}
_ACCEPTANCE = "_speculative_sampling"  # the function that judges a drawn draft
# torch's functions with which transformers' loops pick a token. Ours pick it with kernels of their own.
_PICKERS = (torch, "multinomial"), (torch, "argmax"), (torch, "topk"), (F, "softmax"), (F, "log_softmax")
# Each method that we call, with the parameters that we name.
_METHODS = {
    "generate": ("custom_generate",),
    "_prefill": ("is_first_iteration",),
    "prepare_inputs_for_generation": ("next_sequence_length", "is_first_iteration"),
    "_update_model_kwargs_for_generation": ("is_encoder_decoder", "num_new_tokens"),
    "_extract_generation_mode_kwargs": ("synced_gpus",),
    "_validate_generation_mode": ("generation_mode_kwargs",),
    "_get_candidate_generator": ("inputs_tensor", "target_tokenizer"),
    "_has_unfinished_sequences": (),
    **dict.fromkeys((SAMPLING, BEAMS, DRAFTS), ("stopping_criteria",)),
}
_OUTPUTS = [f"Generate{beam}{kind}Output" for beam in ("", "Beam") for kind in ("DecoderOnly", "EncoderDecoder")]
CROSS_ATTENTIONS = "cross_attentions"
ATTENTION_FIELDS = ("attentions", "decoder_attentions", CROSS_ATTENTIONS)  # of a step's output, and of generate's
TABLE_OFFSET = 4  # some tables of positions start at 2
_LENGTH_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def _utils() -> Any:
    from transformers.generation import utils

    return utils


@functools.cache
def missing_internal() -> str | None:
    """The first thing that our loops need, and this transformers lacks."""
    for name, parameters in _METHODS.items():
        method = getattr(_utils().GenerationMixin, name, None)
        if method is None or not set(parameters) <= inspect.signature(method).parameters.keys():
            return f"GenerationMixin.{name}({', '.join(parameters)})"
    return next((name for name in _OUTPUTS if not hasattr(_utils(), name)), None) or caches.missing_internal()


def _is_stock(model: Model, name: str) -> bool:
    found, stock = getattr(model, name, None), getattr(_utils().GenerationMixin, name, None)
    return getattr(found, "__func__", found) is stock and not is_replaced(stock)


def replaced_loop() -> str | None:
    """The name of a loop that has been replaced in transformers itself, so that we no longer know its arguments."""
    mixin = _utils().GenerationMixin
    return next((name for name in _PARTS if is_replaced(getattr(mixin, name))), None)


@functools.cache
def takes_a_loop(cls: type) -> bool:
    """Whether `custom_generate=` gets through to transformers' generate, with the helpers that the caller gave."""
    if not issubclass(cls, mixin := _utils().GenerationMixin):
        return False
    return all(_only_wraps(base) for base in cls.__mro__[: cls.__mro__.index(mixin)] if "generate" in vars(base))


def _only_wraps(cls: type) -> bool:
    """Whether a class's own generate calls super() with its keywords, and has no loop or streamer of its own."""
    functions = [inspect.unwrap(x) for x in vars(cls).values() if inspect.isfunction(x)]
    codes = [x.__code__ for x in functions if inspect.isfunction(x)]
    words = {word for code in codes for word in (*code.co_names, *code.co_varnames, *map(str, code.co_consts))}
    return (
        any({"super", "generate"} <= set(code.co_names) for code in codes)
        and words.isdisjoint(("streamer", "custom_generate", "_validate_model_kwargs"))
        and inspect.getfullargspec(inspect.unwrap(vars(cls)["generate"])).varkw is not None
    )


def has_own_loop(model: Model, loop: str) -> bool:
    """Whether a subclass, or a replacement in transformers itself, has changed any part of this loop."""
    return (
        not all(_is_stock(model, name) for name in (loop, *_PARTS[loop]))
        or (loop == BEAMS and hasattr(model, "_reorder_cache"))
        or (loop == DRAFTS and is_replaced(getattr(_utils(), _ACCEPTANCE, None)))
        or (loop == SAMPLING and hasattr(_utils(), "StopCheck") and is_replaced(_utils().StopCheck.__call__))
    )


def replaced_picker() -> str | None:
    """The name of a function of torch's that picks tokens, if one has been replaced."""
    return next((f"{home.__name__}.{name}" for home, name in _PICKERS if is_replaced(getattr(home, name))), None)


def preview(model: Model, arguments: Inputs) -> Config:
    """The few settings that choose a loop, as generate will resolve them. Its own way copies a whole config."""
    config, given = copy.copy(model.generation_config), arguments.get("generation_config")
    for name in _MODE_SETTINGS:
        if name in arguments:
            setattr(config, name, arguments[name])
        elif getattr(given, name, None) is not None:
            setattr(config, name, getattr(given, name))
    config.top_k = 2  # so that penalty_alpha alone counts
    return config


def loop_for(config: Config, assistant: Model | None) -> str | None:
    return _LOOPS.get(config.get_generation_mode(assistant).value)


def is_synchronised(model: Model, synced_gpus: bool | None) -> bool:
    if not (synced_gpus or (distributed.is_available() and distributed.is_initialized())):
        return False
    return model._extract_generation_mode_kwargs(None, {}, synced_gpus, None, None)["synced_gpus"]


def check_mode(model: Model, config: Config, helpers: Inputs) -> None:
    """transformers' check of the streamer and the assistant, which it skips for a custom loop."""
    model._validate_generation_mode(config.get_generation_mode(helpers.get("assistant_model")), config, helpers)


def run_stock_loop(model: Model, loop: str, input_ids: Tensor, helpers: Inputs, arguments: Inputs) -> Any:
    function = getattr(type(model), loop)
    taken = {
        name for x in (function, getattr(_utils().GenerationMixin, loop)) for name in inspect.signature(x).parameters
    }
    return function(model, input_ids, **{name: x for name, x in helpers.items() if name in taken}, **arguments)


def with_stop_strings(criteria: Any, tokenizer: Any, stop_strings: Any) -> Any:
    import transformers

    if any(type(criterion) is transformers.StopStringCriteria for criterion in criteria or ()):  # as generate does
        return criteria
    return transformers.StoppingCriteriaList(
        [transformers.StopStringCriteria(tokenizer, stop_strings), *(criteria or ())]
    )


def processor_list(*processors: Any) -> Any:
    import transformers

    return transformers.LogitsProcessorList(processors)


class Names(NamedTuple):
    """Of a decoder's inputs."""

    tokens: str
    positions: str
    mask: str


def names_of(model: Model) -> Names:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    return Names(f"{prefix}input_ids", f"{prefix}position_ids", f"{prefix}attention_mask")


@functools.cache
def takes(cls: type, name: str) -> bool:
    return name in inspect.signature(cls.forward).parameters  # type: ignore[attr-defined]


def is_fed_plainly(model: Model, model_kwargs: Inputs) -> bool:
    """Whether a step's inputs follow from the text in the usual way: one more position, and one more mask bit."""
    return all(_is_stock(model, name) for name in _FEEDING) and model_kwargs.get("token_type_ids") is None


def feeds_all_steps_alike(model: Model) -> bool:
    """Whether one step's inputs show those of all others, but for the text, its positions and its mask.

    A model's own way to prepare them may drop or pass on arguments, as long as it looks into no tensor or cache.
    """
    name, classes = _FEEDING[0], model.__class__.__mro__
    if reads_outputs(model) or name in vars(model):
        return False
    *overrides, stock = (vars(cls)[name] for cls in classes if name in vars(cls))
    return not any(map(is_replaced, (*overrides, stock))) and all(
        inspect.isfunction(x) and set(inspect.unwrap(x).__code__.co_names) <= {"super", name, "get", "pop"}
        for x in overrides
    )


def reads_outputs(model: Model) -> bool:
    """Whether the next inputs may depend on more of a step's outputs than its cache."""
    return not _is_stock(model, _FEEDING[1])


def result_name(output: Any) -> str:
    """The field of a step's output that is replayed: a head's logits, or a backbone's hidden states."""
    return "logits" if "logits" in output else "last_hidden_state"


def backbone_of(model: Model) -> Model | None:
    """The transformers model under the head of a decoder."""
    backbone = model.base_model
    return (
        backbone
        if backbone is not model and modeling.is_model(backbone) and not model.config.is_encoder_decoder
        else None
    )


def by_name(model: Model, args: tuple[Any, ...], kwargs: Inputs) -> tuple[tuple[Any, ...], Inputs]:
    """The arguments of a generate call, with all but the first as keywords if the model's own generate names them."""
    if len(args) < 2:
        return args, kwargs
    parameters = list(inspect.signature(type(model).generate).parameters.values())[2 : len(args) + 1]
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD and x.name not in kwargs]
    return (
        (args[:1], dict(zip(names, args[1:], strict=True)) | kwargs) if len(names) == len(args) - 1 else (args, kwargs)
    )


def prefill(model: Model, input_ids: Tensor, config: Config, model_kwargs: Inputs) -> Any:
    return model._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)


def step_inputs(model: Model, text: Tensor, count: int | None, model_kwargs: Inputs, is_first: bool = False) -> Inputs:
    """For the last `count` tokens of the text."""
    first = {"is_first_iteration": True} if is_first else {}
    count = count if model_kwargs["use_cache"] else None
    return model.prepare_inputs_for_generation(text, next_sequence_length=count, **first, **model_kwargs)


def after_step(model: Model, outputs: Any, model_kwargs: Inputs) -> Inputs:
    """With room for one more token."""
    is_paired = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder=is_paired)


def resized(model: Model, model_kwargs: Inputs, change: int) -> Inputs:
    """For a text that is longer, or shorter, by `change` tokens. The model must be fed plainly."""
    if change > 0:
        return model._update_model_kwargs_for_generation(
            {}, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder, num_new_tokens=change
        )
    names = (*names_of(model)[1:], "mm_token_type_ids") if change else ()
    return model_kwargs | {
        name: model_kwargs[name][..., :change] for name in names if model_kwargs.get(name) is not None
    }


def decoding(model: Model) -> AbstractContextManager[Any]:
    """Around the steps of a call. In it, transformers 5.17 switches experts to a product that suits few tokens."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def position_limits(model: Model) -> list[int]:
    """The lengths past which the model may fail, or rescale its positions."""
    # Of a flat encoder-decoder config, the decoder's is a deep copy, which takes half a millisecond.
    config = model.config.get_text_config(decoder=True) if model.config.sub_configs else model.config
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, prefix + name, None) for name in _LENGTH_SETTINGS for prefix in ("", "decoder_")]
    for settings in (rope, *rope.values()):  # each kind of layer may have its own
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            limits.append(settings.get("original_max_position_embeddings"))
    return [limit for limit in limits if isinstance(limit, int)]


def attention_fields(model: Model, model_kwargs: Inputs, steps: list[Any]) -> dict[str, Any]:
    """What generate returns for output_attentions. `steps` has the fields of each step's output, from the prompt on."""
    if not model.config.is_encoder_decoder:
        return {ATTENTION_FIELDS[0]: tuple(step.get(ATTENTION_FIELDS[0]) for step in steps)}
    fields = {name: tuple(step.get(name) for step in steps) for name in ATTENTION_FIELDS[1:]}
    return fields | {"encoder_attentions": model_kwargs["encoder_outputs"].get("attentions")}


def output(model: Model, loop: str, model_kwargs: Inputs, **fields: Any) -> Any:
    """What generate returns with return_dict_in_generate."""
    cls = getattr(_utils(), _OUTPUTS[2 * (loop == BEAMS) + model.config.is_encoder_decoder])
    keyword = caches.keyword_in(model_kwargs)
    cache_field = next(name for name in caches.KEYWORDS if name in cls.__dataclass_fields__)
    given = {name: value for name, value in fields.items() if value is not None}
    return cls(**given, **{cache_field: keyword and model_kwargs[keyword]})

"""Describes transformers' logits processors and stopping criteria in plain terms, for our decoding loops.

An object is known only if its class is transformers' own, with its own `__call__` and just the attributes listed here.
Any other has no description, and the loops call it as transformers does.
"""

import array
import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.compat.replaced import is_replaced

Processor = Callable[[Tensor, Tensor], Tensor]

ALWAYS = range(sys.maxsize)
_PROCESSORS, _CRITERIA = "transformers.generation.logits_process", "transformers.generation.stopping_criteria"
_ALLOWED_TOKENS, _LONG_LIST = "_prefix_allowed_tokens_fn", 64


@dataclass(frozen=True)
class Stateless:
    """Neither keeps nor changes its arguments, and does nothing unless the text has one of these lengths."""

    lengths: range = ALWAYS


@dataclass(frozen=True)
class Warper:
    """A stateless filter that sets one of the sample op's settings."""

    setting: str
    value: float


@dataclass(frozen=True)
class Suppression:
    tokens: list[int]
    lengths: range = ALWAYS


@dataclass(frozen=True)
class TextRepeats:
    """Penalises tokens that repeat an n-gram of the text, from each row's start on. Without a penalty it bans them."""

    size: int
    penalty: float | None = None
    starts: int | Tensor = 0


@dataclass(frozen=True)
class SourceRepeats:
    """The same for the [prompts, count, n] n-grams of the encoder's input."""

    ngrams: Tensor
    penalty: float | None = None


@dataclass(frozen=True)
class Bias:
    """Adds to the score of each sequence's last token, if the text ends with its others."""

    sequences: Mapping[tuple[int, ...], float]


@dataclass(frozen=True)
class Timestamps:
    start: int
    first_timestamp: int
    end_token: int
    latest_opening: int | None  # counted from the first timestamp
    weighs: bool


@dataclass(frozen=True)
class Finite:
    """Turns NaN into zero, and infinities into the extreme finite values."""


Description = Stateless | Warper | Suppression | TextRepeats | SourceRepeats | Bias | Timestamps | Finite


def _ids(tokens: Tensor) -> list[int]:
    return [int(token) for token in tokens.flatten().tolist()]


def _only(length: int) -> range:
    return range(length, length + 1)


def _filter(setting: str, p: Any) -> Description:
    is_plain = (p.filter_value, p.min_tokens_to_keep) == (-math.inf, 1)
    return Warper(setting, getattr(p, setting)) if is_plain else Stateless()


def _repetition(p: Any) -> Description:
    return TextRepeats(1, float(p.penalty), 0 if p.prompt_ignore_length is None else p.prompt_ignore_length)


def _source_ngrams(p: Any) -> Description:
    prompts = [
        [(*start, last) for start, lasts in found.items() for last in set(lasts)] for found in p.generated_ngrams
    ]
    count, nothing = max(1, *map(len, prompts)), (-1,) * p.ngram_size
    padded = [ngrams + [nothing] * (count - len(ngrams)) for ngrams in prompts]
    return SourceRepeats(torch.tensor(padded, dtype=torch.long, device="cpu"))


def _timestamps(p: Any) -> Description | None:
    if p.no_timestamps_token_id != p.timestamp_begin - 1 or not isinstance(p.eos_token_id, int):
        return None
    weighs = bool(p._detect_timestamp_from_logprob)
    return Timestamps(p.begin_index, p.timestamp_begin, p.eos_token_id, p.max_initial_timestamp_index, weighs)


_HELPERS = ("_get_ngrams", "_get_generated_ngrams", "_prepare_bias_variables")  # that known processors call
_BIAS_ATTRIBUTES = "sequence_bias length_1_bias multi_token_biases prepared_bias_variables"

# For each class, the attributes that it may have, and how to read them.
_READERS: dict[str, tuple[str, Callable[[Any], Description | None]]] = {
    "TemperatureLogitsWarper": ("temperature", lambda p: Warper("temperature", float(p.temperature))),
    "TopKLogitsWarper": ("top_k filter_value min_tokens_to_keep", functools.partial(_filter, "top_k")),
    "TopPLogitsWarper": ("top_p filter_value min_tokens_to_keep", functools.partial(_filter, "top_p")),
    "MinPLogitsWarper": ("min_p filter_value min_tokens_to_keep", functools.partial(_filter, "min_p")),
    "LogitNormalization": ("", lambda _: Stateless()),
    "InfNanRemoveLogitsProcessor": ("", lambda _: Finite()),
    "ForcedBOSTokenLogitsProcessor": ("bos_token_id", lambda _: Stateless(_only(1))),
    "ForcedEOSTokenLogitsProcessor": ("max_length eos_token_id", lambda p: Stateless(_only(p.max_length - 1))),
    "MinLengthLogitsProcessor": (
        "min_length eos_token_id",
        lambda p: Suppression(_ids(p.eos_token_id), range(p.min_length)),
    ),
    "MinNewTokensLengthLogitsProcessor": (
        "prompt_length_to_skip min_new_tokens eos_token_id",
        lambda p: Suppression(_ids(p.eos_token_id), range(p.prompt_length_to_skip + p.min_new_tokens)),
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda p: Suppression(_ids(p.suppress_tokens))),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens begin_index",
        lambda p: Suppression(_ids(p.begin_suppress_tokens), _only(p.begin_index)),
    ),
    "RepetitionPenaltyLogitsProcessor": ("penalty prompt_ignore_length logits_indices cu_seq_lens_q", _repetition),
    "EncoderRepetitionPenaltyLogitsProcessor": (
        "penalty encoder_input_ids",
        lambda p: SourceRepeats(p.encoder_input_ids[..., None], float(p.penalty)),
    ),
    "NoRepeatNGramLogitsProcessor": ("ngram_size", lambda p: TextRepeats(p.ngram_size)),
    "EncoderNoRepeatNGramLogitsProcessor": ("ngram_size batch_size generated_ngrams", _source_ngrams),
    "SequenceBiasLogitsProcessor": (_BIAS_ATTRIBUTES, lambda p: Bias(p.sequence_bias)),
    "NoBadWordsLogitsProcessor": (f"{_BIAS_ATTRIBUTES} bad_word_ids", lambda p: Bias(p.sequence_bias)),
    "WhisperTimeStampLogitsProcessor": (
        "no_timestamps_token_id timestamp_begin eos_token_id begin_index max_initial_timestamp_index "
        "_detect_timestamp_from_logprob",
        _timestamps,
    ),
}


def _is_stock(value: object, module: str, name: str, attributes: str = "") -> bool:
    home, kind = sys.modules.get(module), type(value)
    if home is None or kind is not getattr(home, name, None):
        return False
    code = getattr(kind.__call__, "__code__", None)
    return code is not None and code.co_filename == home.__file__ and vars(value).keys() <= set(attributes.split())


def describe(processor: object) -> Description | None:
    """What a logits processor does, or None if it is unknown."""
    name = type(processor).__name__
    if name not in _READERS or not _is_stock(processor, _PROCESSORS, name, _READERS[name][0]):
        return None
    if any(is_replaced(getattr(owner, x, None)) for owner in (sys.modules[_PROCESSORS], processor) for x in _HELPERS):
        return None
    try:
        return _READERS[name][1](processor)
    except (AttributeError, TypeError):
        return None


def members(processors: Any) -> Sequence[Any]:
    """The processors in a list of them. A list of another class may do anything, so it counts as one."""
    return processors if _is_stock(processors, _PROCESSORS, "LogitsProcessorList") else [processors]


def _as_index(tokens: Any) -> Any:
    """A long list of ids as a tensor, with which torch indexes far sooner. Any other value is as given."""
    if type(tokens) is list and len(tokens) >= _LONG_LIST and type(tokens[0]) is int:
        with contextlib.suppress(TypeError, OverflowError):  # which the processor will then raise in its own words
            return torch.frombuffer(array.array("q", tokens), dtype=torch.long)
    return tokens


def _with_quick_lists(processor: Any) -> Any:
    """For the processor of `prefix_allowed_tokens_fn`, a copy that gets its lists as tensors. Any other is as given."""
    if not _is_stock(processor, _PROCESSORS, "PrefixConstrainedLogitsProcessor", f"{_ALLOWED_TOKENS} _num_beams"):
        return processor
    twin = copy.copy(processor)
    setattr(twin, _ALLOWED_TOKENS, lambda *args: _as_index(getattr(processor, _ALLOWED_TOKENS)(*args)))
    return twin


def call_unknown(processors: Any, processor: Any, text: Tensor, scores: Tensor) -> Tensor:
    """Calls one of the `members` through a list, which checks its signature."""
    return (processor if processor is processors else type(processors)([_with_quick_lists(processor)]))(text, scores)


@dataclass(frozen=True)
class Criteria:
    """Stopping criteria by kind. All known ones leave the model alone, and ignore the scores."""

    ends: list[int]
    lengths: list[Any]  # for `is_too_long`
    timers: list[Any]  # stop all rows at once, whatever their text
    strings: list[Any]  # can be called with a copy of the text on the host
    are_all_known: bool
    pads: bool  # whether a row that has stopped is fed the pad token


def describe_criteria(criteria: Any) -> Criteria:
    def find(name: str, needed: str, others: str = "") -> list[Any]:
        found = [each for each in criteria if _is_stock(each, _CRITERIA, name, f"{needed} {others}")]
        return [each for each in found if vars(each).keys() >= set(needed.split())]

    ends = [each for each in find("EosTokenCriteria", "eos_token_id") if isinstance(each.eos_token_id, Tensor)]
    lengths = find("MaxLengthCriteria", "max_length max_position_embeddings")
    timers = find("MaxTimeCriteria", "max_time initial_timestamp")
    strings = find(
        "StopStringCriteria",
        "stop_strings",
        "embedding_vec max_valid_positions max_valid_end_lens maximum_token_len num_stop_strings target_lens "
        "_stop_string_matching_mode _stop_strings_for_matching",
    )
    is_complete = len(ends + lengths + timers + strings) == len(criteria)
    return Criteria(
        ends=[token for each in ends for token in _ids(each.eos_token_id)],
        lengths=lengths,
        timers=timers,
        strings=strings,
        are_all_known=is_complete and _is_stock(criteria, _CRITERIA, "StoppingCriteriaList"),
        pads=any(hasattr(each, "eos_token_id") for each in criteria),
    )


def is_too_long(criteria: Criteria, length: int) -> bool:
    """Whether a text of this length must stop."""
    return any(length >= each.max_length for each in criteria.lengths)


def warn_of_length(criteria: Criteria, text: Tensor) -> None:
    """Lets transformers warn if the text has outgrown the model's positions."""
    for each in criteria.lengths:
        if each.max_position_embeddings is not None and text.shape[1] > each.max_position_embeddings:
            each(text, None)


def special_tokens(config: Any, kind: str) -> list[int]:
    """The "pad" or "eos" ids of a generation config, as `generate` has settled them."""
    tokens = getattr(config, f"_{kind}_token_tensor", getattr(config, f"{kind}_token_id", None))
    if tokens is None and kind == "pad":
        return special_tokens(config, "eos")[:1]
    return [] if tokens is None else _ids(tokens if isinstance(tokens, Tensor) else torch.tensor(tokens, device="cpu"))


class _RiggedDraw(TorchFunctionMode):
    """Makes torch.multinomial draw the first tokens, without touching a generator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.tensor([[0, 1]], device="cpu") if func is torch.multinomial else func(*args, **kwargs or {})


@functools.cache
def sorts_drawn_beams() -> bool:
    """Whether beam sampling ranks its candidates by score. Older versions keep the order in which they were drawn."""
    from transformers import GenerationMixin

    try:
        with torch.device("cpu"), _RiggedDraw():
            scores, *_ = GenerationMixin()._get_top_k_continuations(
                accumulated_log_probs=torch.tensor([[-2.0, -1.0]]),
                running_sequences=torch.zeros(1, 1, 1, dtype=torch.long),
                running_beam_indices=torch.zeros(1, 1, 1, dtype=torch.long),
                cur_len=0,
                decoder_prompt_len=0,
                do_sample=True,
                beams_to_keep=2,
                num_beams=1,
                vocab_size=2,
                batch_size=1,
            )
    except Exception:
        return True
    return bool(scores[0, 0] > scores[0, 1])

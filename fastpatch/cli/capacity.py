"""What a model takes: text, pictures or sound, which tokens, and how many."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def takes(method: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(method).parameters


def takes_text(model: PreTrainedModel) -> bool:
    return takes(model.forward, "input_ids")


def media_of(model: PreTrainedModel) -> list[str]:
    """Those of "image" and "audio" that the model takes."""
    declared = model.input_modalities
    kinds = {declared} if isinstance(declared, str) else set(declared)
    # Remote code declares none, and a text model may inherit those of the multimodal one that it is part of.
    if model.main_input_name == "pixel_values" and "video" not in kinds:
        kinds.add("image")
    if model.main_input_name in ("input_values", "input_features"):
        kinds.add("audio")
    arguments = " ".join(inspect.signature(model.forward).parameters)
    signs = {"image": ("pixel", "image", "patches"), "audio": ("input_values", "input_features", "audio")}
    return [kind for kind, words in signs.items() if kind in kinds and any(word in arguments for word in words)]


def runs_on_text_alone(model: PreTrainedModel) -> bool:
    """True of a vision-language model, which puts a picture among its tokens, but not of one such as CLIP."""
    splices = model.can_generate() or hasattr(model.config, "image_token_id")
    picture = inspect.signature(model.forward).parameters.get("pixel_values")
    needs_media = (media_of(model) and not splices) or (picture and picture.default is picture.empty)
    return model.main_input_name == "input_ids" and takes_text(model) and not needs_media


def vocabulary(model: PreTrainedModel) -> int | None:
    with contextlib.suppress(NotImplementedError, AttributeError):  # it has several tables, or another kind of input
        if model.main_input_name == "input_ids":
            return model.get_input_embeddings().num_embeddings
    return getattr(model.config.get_text_config(), "vocab_size", None)


def positions(model: PreTrainedModel) -> int | None:
    """How long a text can be, if the model says."""
    text = model.config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    is_stretched = (getattr(text, "rope_parameters", None) or {}).get("factor")
    return limit if limit and limit > 0 and not is_stretched else None


def room_after(model: PreTrainedModel, prompt_tokens: int) -> int | None:
    """How many new tokens the model has positions for, if it says. Refuses a prompt that is too long."""
    if not (limit := positions(model)):
        return None
    if not model.can_generate() and prompt_tokens > limit:
        raise ValueError(f"expected a text that fits the model's {limit} positions, got {prompt_tokens} tokens")
    start_tokens = 1 if takes_text(model) else 4  # a speech decoder's also name the language and the task
    room = limit - (start_tokens if model.config.is_encoder_decoder else prompt_tokens)
    if model.can_generate() and (prompt_tokens > limit or room < 1):
        raise ValueError(f"expected a prompt that leaves room in the model's {limit} positions, got {prompt_tokens}")
    return room


def check_tokens(model: PreTrainedModel, tokens: Tensor) -> None:
    if not tokens.numel():
        raise ValueError("expected text in which the tokenizer finds a token, got none")
    if (size := vocabulary(model)) and (highest := int(tokens.max())) >= size:
        raise ValueError(f"the tokenizer is larger than the model's vocabulary of {size}: it gave token {highest}")

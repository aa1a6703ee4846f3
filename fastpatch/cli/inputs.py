"""Makes a model's inputs, from the user's text and files or from nothing."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.cli import capacity, media, mistakes
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import note

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Inputs = dict[str, Any]
REQUEST = "Describe this in detail."  # goes with a picture or a sound
DECODER_TOKENS = 32
_USUAL_SIDE, _USUAL_RATE = 224, 16000


class Example(NamedTuple):
    inputs: Inputs
    description: str

    @property
    def tokens(self) -> int | None:
        return self.inputs["input_ids"].shape[-1] if "input_ids" in self.inputs else None


def given_media(args: argparse.Namespace, model: PreTrainedModel) -> list[str]:
    """Which of --image and --audio the user gave."""
    given = [kind for kind in ("image", "audio") if getattr(args, kind)]
    for kind in set(given) - set(capacity.media_of(model)):
        raise ValueError(f"--{kind}: expected a model that takes {kind} input, got a {type(model).__name__}")
    return given


def of_tokens(tokens: Tensor) -> Example:
    return Example({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, f"{tokens.shape[1]} tokens")


def of_text(checkpoint: Checkpoint, text: str) -> Example:
    tokens = checkpoint.tokenizer()(text, return_tensors="pt", verbose=False)["input_ids"]
    capacity.check_tokens(checkpoint.skeleton, tokens)
    return of_tokens(tokens)


def random_tokens(vocabulary: int | None, rows: int, length: int) -> Tensor:
    size = vocabulary or 256  # a model of characters has no table
    # Special tokens sit at either end of the vocabulary.
    return torch.randint(size // 4, size // 2, (rows, length), generator=torch.Generator().manual_seed(0))


def chat_turns(templated: Any, request: Any, system: str | None) -> list[dict[str, Any]] | None:
    """The conversation for a tokenizer's or a processor's chat template, or None if it has no template.

    `request` is a text for a tokenizer, and a list of parts for a processor.
    """
    turns = [{"role": "user", "content": request}]
    if system is None:
        return turns if templated.chat_template else None
    if not templated.chat_template:
        raise ValueError("--system: expected a model with a chat template, got one without")
    content = system if isinstance(request, str) else [{"type": "text", "text": system}]
    turns.insert(0, {"role": "system", "content": content})
    with mistakes.prefixed("--system: the model's chat template refuses it"):
        if system.strip() not in templated.apply_chat_template(turns, tokenize=False):
            raise ValueError("it has no place for a system message")
    return turns


def of_media(
    checkpoint: Checkpoint,
    args: argparse.Namespace,
    kinds: list[str],
    text: str | None,
    *,
    is_whole: bool = False,
    system: str | None = None,
) -> Example:
    """What the model's processor makes of the user's picture or sound, or of a made-up one, and of `text`.

    A sound is cut to the model's window, if it has one, unless `is_whole`.
    """
    processor = checkpoint.processor(kinds[0], with_text=text is not None)
    content: dict[str, Any] = {}
    options: dict[str, Any] = {"return_tensors": "pt"}
    parts = []
    if "image" in kinds:
        content["image"] = media.picture(args.image)
        parts.append("a picture of {} x {}".format(*content["image"].size))
    if "audio" in kinds:
        rate = getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", _USUAL_RATE)
        content["audio"] = media.sound(args.audio, rate)
        options["sampling_rate"] = rate
        if len(content["audio"]) > (window := getattr(processor, "n_samples", math.inf)) and is_whole:
            options |= {"truncation": False, "return_attention_mask": True}
            window = math.inf
        parts.append(f"{min(len(content['audio']), window) / rate:.1f} s of sound")
    with mistakes.prefixed("the model's processor fails"):
        if text is None:
            found = processor(content[kinds[0]], **options)
        else:
            found = _with_text(processor, content, text, system)
    if text is not None:
        capacity.check_tokens(checkpoint.skeleton, torch.tensor(processor.tokenizer(text)["input_ids"]))
        parts.append(f"text, {found['input_ids'].shape[-1]} tokens in all")
    return Example(dict(found), " and ".join(parts))


def _with_text(processor: Any, content: dict[str, Any], text: str, system: str | None) -> Any:
    parts = [*({"type": kind, kind: value} for kind, value in content.items()), {"type": "text", "text": text}]
    if turns := chat_turns(processor, parts, system):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(turns, **options)
    marks = [str(getattr(processor, f"{kind}_token", None) or "") for kind in content]  # where each is to go
    text = "".join(mark for mark in marks if mark not in text) + text
    keywords = {"images" if kind == "image" else kind: value for kind, value in content.items()}
    return processor(text=text, **keywords, return_tensors="pt")


def of_noise(model: PreTrainedModel) -> Example:
    """Random inputs of the shapes that the config gives, for want of a processor."""
    name, config = model.main_input_name, model.config
    name = "pixel_values" if name == "input_ids" and "image" in capacity.media_of(model) else name
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or _USUAL_SIDE
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        shape = [*frames, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)]
    elif name == "input_values" and not hasattr(config, "num_mel_bins"):
        shape = [media.SECONDS * _USUAL_RATE]
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]  # the encoder takes every other frame
    else:
        raise ValueError(f"{type(model).__name__} takes {name}, whose shape its config does not give")
    inputs = {name: torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}
    if capacity.takes_text(model):
        inputs |= of_tokens(random_tokens(capacity.vocabulary(model), 1, 8)).inputs
    return Example(inputs, f"random {name} of {' x '.join(map(str, shape))}")


def best_available(
    checkpoint: Checkpoint, args: argparse.Namespace, text: str | None, *, config_only: bool = False
) -> Example | None:
    """For a model of pictures or sound: the user's files, else made-up ones, else noise. None if text must do."""
    model = checkpoint.skeleton
    text = (REQUEST if text is None else text) if capacity.takes_text(model) else None
    if given := given_media(args, model):
        return of_media(checkpoint, args, given, text)
    if (kinds := capacity.media_of(model)[:1]) and not config_only:
        try:
            return of_media(checkpoint, args, kinds, text)
        except ValueError as error:
            note(f"using {'text alone' if capacity.runs_on_text_alone(model) else 'random input'}: {error}")
    return None if capacity.runs_on_text_alone(model) else of_noise(model)


def repeated(inputs: Inputs, rows: int) -> Inputs:
    """A batch of copies."""
    return {
        name: x.repeat(rows, *[1] * (x.dim() - 1)) if isinstance(x, Tensor) else x * rows if isinstance(x, list) else x
        for name, x in inputs.items()
    }


def varied(inputs: Inputs, rows: int) -> Inputs:
    """A batch of copies, whose pictures or sounds differ a little, so that they round differently."""
    batch, generator = repeated(inputs, rows), torch.Generator().manual_seed(0)
    for name, x in batch.items():
        if isinstance(x, Tensor) and x.is_floating_point() and "mask" not in name:
            batch[name] = x * (1 + 0.1 * torch.randn(x.shape, generator=generator)).to(x)
    return batch


def padded_batch(tokens: Tensor, model: PreTrainedModel) -> Inputs:
    """A batch of two copies of `tokens`. A third of the second is masked, on the side where this model pads."""
    tokens = tokens.repeat(2, 1)
    mask, pads_left = torch.ones_like(tokens), model.can_generate() and not model.config.is_encoder_decoder
    mask[1, : tokens.shape[1] // 3] = 0
    return {"input_ids": tokens, "attention_mask": mask if pads_left else mask.flip(1)}


def placed(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    """On the model's device, and in its dtype."""
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }


def for_forward(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    """Adds what a forward needs beyond a prompt."""
    if type(model).__name__.endswith("ForMultipleChoice"):  # the rows become the choices of one question
        return {name: x[None] for name, x in inputs.items()}
    if not capacity.takes(model.forward, "decoder_input_ids"):
        return inputs
    if set(inputs) == {"input_ids", "attention_mask"}:
        return inputs | {"decoder_input_ids": inputs["input_ids"]}
    first, length = next(iter(inputs.values())), min(DECODER_TOKENS, capacity.positions(model) or DECODER_TOKENS)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return inputs | {"decoder_input_ids": random_tokens(vocabulary, len(first), length).to(first.device)}

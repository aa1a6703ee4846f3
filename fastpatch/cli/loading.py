"""Loads what MODEL and its flags name. transformers is imported on use, so that --help is quick."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fastpatch.cli.output import first_line, progress

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected at least {minimum}, got {text}")
        return int(text)

    return count


def _device(name: str) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    names = ["cpu"]
    if found:
        names += [found.type, *(f"{found.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if name not in ("auto", *names):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, got {name!r}")
    return (found or torch.device("cpu")) if name == "auto" else torch.device(name)


def add_arguments(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    if runs:
        dtypes = ["auto", "float32", "float16", "bfloat16"]
        parser.add_argument("--dtype", default="auto", choices=dtypes, help="default: the checkpoint's")
        parser.add_argument("--device", default="auto", type=_device, help="default: a GPU, if there is one")


@contextlib.contextmanager
def _reading(what: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields from_pretrained's options, and turns any error in loading, whatever the format, into a ValueError."""
    try:
        yield {"trust_remote_code": args.trust_remote_code}
    except Exception as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it has Python code of its own; pass --trust-remote-code if you trust it"
        raise ValueError(f"cannot load the {what} of {args.model!r}: {cause}") from error


def config(args: argparse.Namespace, generates: bool = True) -> PreTrainedConfig:
    import transformers

    with _reading("config", args) as options:
        found = transformers.AutoConfig.from_pretrained(args.model, **options)
    if generates and not can_generate(found):
        name = (found.architectures or [found.model_type])[0]
        raise ValueError(f"MODEL: expected a causal or seq2seq language model, got a {name}")
    return found


def _model_class(config: PreTrainedConfig) -> Any:
    """The class that saved the checkpoint, or else an auto class. A wrong one would add a head of random weights."""
    import transformers

    own = getattr(config, "auto_map", None) or {}
    causal, seq2seq = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
    if not own and (saved := getattr(transformers, (config.architectures or [""])[0], None)):
        return saved
    auto = seq2seq if config.is_encoder_decoder else causal
    return auto if auto.__name__ in own or type(config) in auto._model_mapping else transformers.AutoModel


def can_generate(config: PreTrainedConfig) -> bool:
    cls = _model_class(config)
    return cls.can_generate() if hasattr(cls, "can_generate") else cls.__name__ != "AutoModel"


def random_model(args: argparse.Namespace, config: PreTrainedConfig, device: torch.device | str) -> PreTrainedModel:
    cls, dtype = _model_class(config), getattr(args, "dtype", "auto")
    options = {} if dtype == "auto" else {"dtype": getattr(torch, dtype)}
    with _reading("model", args) as trust, torch.device(device):
        built = cls.from_config(config, **options, **trust) if hasattr(cls, "from_config") else None
        return (cls._from_config(config, **options) if built is None else built).eval()


def model(args: argparse.Namespace, config: PreTrainedConfig) -> PreTrainedModel:
    progress(f"loading {args.model} on {args.device}")
    cls = _model_class(config)
    with _reading("weights", args) as options:
        options["use_kernels"] = False  # by default, newer transformers download kernels for a GPU
        return cls.from_pretrained(args.model, config=config, dtype=args.dtype, device_map=args.device, **options)


def tokenizer(args: argparse.Namespace) -> PreTrainedTokenizerBase:
    import transformers

    with _reading("tokenizer", args) as options:
        found = transformers.AutoTokenizer.from_pretrained(args.model, **options)
        # Without its files, transformers makes a tokenizer of the special tokens alone.
        if len(found) <= len(found.all_special_ids) + 2:
            raise ValueError("its files are missing")
    return found


def room_after(config: PreTrainedConfig, prompt_tokens: int) -> int | None:
    """How many new tokens the model has positions for, if it says. Refuses a prompt that leaves none."""
    if not prompt_tokens:
        raise ValueError("expected text in which the tokenizer finds a token, got none")
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0 or (getattr(text, "rope_parameters", None) or {}).get("factor"):  # which stretches it
        return None
    room = limit - (1 if config.is_encoder_decoder else prompt_tokens)
    if prompt_tokens > limit or room < 1:
        raise ValueError(f"expected a prompt that leaves room in the model's {limit} positions, got {prompt_tokens}")
    return room

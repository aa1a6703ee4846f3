"""The flags that several subcommands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

_DTYPES = {
    "auto": (),
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
}


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected at least {minimum}, got {text}")
        return int(text)

    return count


def utf8(text: str) -> str:
    """Python keeps the bytes of an argument that its locale cannot decode as lone surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"expected UTF-8 text, got another byte at position {error.start}") from None


def _dtype(name: str) -> str:
    spelling = name.lower().removeprefix("torch.")
    for dtype, others in _DTYPES.items():
        if spelling in (dtype, *others):
            return dtype
    raise argparse.ArgumentTypeError(f"expected auto, fp32, fp16 or bf16, got {name!r}")


def _device(name: str) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    names = ["cpu"]
    if found:
        names += [found.type, *(f"{found.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if name not in ("auto", *names):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, got {name!r}")
    return (found or torch.device("cpu")) if name == "auto" else torch.device(name)


def add_for_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or PEFT adapter: a folder, or a hub name or address")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub; default: main")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    parser.add_argument("--load-in-4bit", action="store_true", help="quantise to NF4, with bitsandbytes")


def add_for_running(parser: argparse.ArgumentParser) -> None:
    add_for_loading(parser)
    parser.add_argument("--dtype", default="auto", type=_dtype, help="fp32, fp16 or bf16; default: the checkpoint's")
    parser.add_argument("--device", default="auto", type=_device, help="default: a GPU, if there is one")
    parser.add_argument("--image", type=Path, help="a picture, for a model that takes one")
    parser.add_argument("--audio", type=Path, help="a WAV file, for a model that takes sound")

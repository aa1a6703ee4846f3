"""The flags that several subcommands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from fastpatch.patcher import USES


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected at least {minimum}, got {text}")
        return int(text)

    return count


def utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's stray bytes as lone surrogates
        raise argparse.ArgumentTypeError(f"expected UTF-8 text, got another byte at position {error.start}") from None
    return text


def _device(name: str) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    names = ["cpu"]
    if found:
        names += [found.type, *(f"{found.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if name not in ("auto", *names):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, got {name!r}")
    return (found or torch.device("cpu")) if name == "auto" else torch.device(name)


def add_for_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder, of a model or a PEFT adapter")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    parser.add_argument("--load-in-4bit", action="store_true", help="quantise to NF4, with bitsandbytes")


def add_cuda_graphs(parser: argparse.ArgumentParser) -> None:
    def uses(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if not set(names) <= set(USES):
            raise argparse.ArgumentTypeError(f"expected none, or any of {','.join(USES)}, got {text!r}")
        return names

    description = f"what to replay: any of {','.join(USES)}, or none; default: as patch_model does"
    parser.add_argument("--cuda-graphs", type=uses, default=True, metavar="CALLS", help=description)


def add_for_running(parser: argparse.ArgumentParser) -> None:
    add_for_loading(parser)
    dtypes = ["auto", "float32", "float16", "bfloat16"]
    parser.add_argument("--dtype", default="auto", choices=dtypes, help="default: the checkpoint's")
    parser.add_argument("--device", default="auto", type=_device, help="default: a GPU, if there is one")
    parser.add_argument("--image", type=Path, help="a picture, for a model that takes one")
    parser.add_argument("--audio", type=Path, help="a WAV file, for a model that takes sound")

"""What the examples share: arguments, loading, and a timed comparison of stock with patched."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fastpatch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def argument_parser(description: str | None, model: str, text: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=model, help="a hub name or a folder")
    if text:
        parser.add_argument("--text", default=text, help="the model's input")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"], help="of the weights")
    return parser


def load(auto_class: Any, name: str, dtype: str, move: bool = True) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    try:
        # By default, newer transformers download kernels for a GPU, which needs a network.
        model = auto_class.from_pretrained(name, dtype=dtype, use_kernels=False)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        sys.exit(f"error: expected the hub name or folder of a model for {auto_class.__name__}, got {name!r}\n{cause}")
    print(f"{name} on {DEVICE}, in {dtype}\n")
    return model.to(DEVICE) if move else model, tokenizer


def timed(generate: Callable[[], str], runs: int) -> tuple[str, float]:
    """The text, and the median time in milliseconds after a warm-up."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    text = generate()
    seconds = []
    for _ in range(runs):
        synchronize()
        start = time.perf_counter()
        text = generate()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return text, 1000 * statistics.median(seconds)


def compare(model: Any, generate: Callable[[], str], runs: int = 3, **options: Any) -> None:
    stock_text, stock_ms = timed(generate, runs)
    fastpatch.patch_model(model, **options)
    patched_text, patched_ms = timed(generate, runs)

    print(fastpatch.patch_report(model), end="\n\n")
    print(f"stock   {stock_ms:8.1f} ms  {stock_text!r}")
    print(f"patched {patched_ms:8.1f} ms  {patched_text!r}")

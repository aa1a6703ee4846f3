"""Whole generate calls, 128 tokens in and 256 out, on models of real shapes with random weights."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fastpatch
from models import LLAMAS, T5_BASE, build, sharing_weights, tokens
from timing import interleaved, main, print_table

NEW_TOKENS, STOCK_TOKENS = 256, 32
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(name: str, stock: Any, cases: dict[str, tuple[int, dict[str, Any]]]) -> None:
    """Stock is slow and even, so it is timed on fewer tokens. The same call comes first, as cuDNN plans each length."""
    ours, rows = fastpatch.patch_model(sharing_weights(stock), strict=True), {}
    for label, (batch, options) in cases.items():
        options = {"inputs": tokens(batch, 128), "eos_token_id": None, "max_new_tokens": NEW_TOKENS, **options}
        row: dict[str, float | str] = {}
        if batch == 1 and not options.get("do_sample"):
            shorter = partial(seconds, partial(stock.generate, **options | {"max_new_tokens": STOCK_TOKENS}))
            row["stock"] = STOCK_TOKENS / interleaved({"": shorter}, rounds=1)[""]
        call = partial(seconds, partial(ours.generate, **options))
        first, later = call(), interleaved({"": call}, rounds=3)[""]
        row |= {"fastpatch": batch * NEW_TOKENS / later, "first call, extra s": first - later}
        rows[label] = row | {"report": fastpatch.patch_report(ours).replay_reason}
    print_table(f"{name}, tokens/s", rows)


def llama(name: str) -> None:
    stock = build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMAS[name]))
    compare(name, stock, {"greedy": (1, {}), "sampling": (1, SAMPLING), "batch 8": (8, {}), "batch 64": (64, {})})


def llama_1b() -> None:
    llama("llama-1b")


def llama_8b() -> None:
    llama("llama-8b")


def flan_t5_base() -> None:
    stock = build(transformers.AutoModelForSeq2SeqLM, transformers.T5Config(**T5_BASE, decoder_start_token_id=0))
    compare("flan-t5-base", stock, {"greedy": (1, {}), "sampling": (1, SAMPLING), "4 beams": (1, {"num_beams": 4})})


if __name__ == "__main__":
    main(__doc__, [llama_1b, flan_t5_base, llama_8b])

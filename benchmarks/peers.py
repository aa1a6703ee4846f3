"""Adds torch.compile and Liger to the tables of replay.py and passes.py."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import passes
import replay
from models import under_liger
from tables import installed, report
from timing import WARM_UP, Call, Case, Row, in_processes, main, median_seconds, seconds
from workloads import CHAT, make, text


def compiled(call: Call, repeats: int, figure_for: Callable[[float], float]) -> Callable[[], Row]:
    warm_up = sum(seconds(call) for _ in range(WARM_UP))

    def measure() -> Row:
        later = median_seconds(call, repeats)
        return {"torch.compile": figure_for(later), "its compiling, s": warm_up - WARM_UP * later}

    return measure


def generate(name: str, head: str = "ForCausalLM", rows: int = 1, **options: Any) -> Callable[[], Row]:
    options |= {"cache_implementation": "static", "max_new_tokens": replay.NEW_TOKENS}
    call = partial(make(name, head).generate, **replay.prompts(rows), **options)
    return compiled(call, 3, lambda taken: rows * replay.NEW_TOKENS / taken)


def forward(name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[], Row]:
    model = torch.compile(make(name, "", dtype), mode="reduce-overhead")
    return compiled(torch.no_grad()(partial(model, **text(*shape))), passes.REPEATS, lambda taken: 1000 * taken)


def step(name: str, head: str, rows: int) -> Callable[[], Row]:
    model = torch.compile(make(name, head, torch.float32).train(), mode="reduce-overhead")
    return compiled(partial(passes.train_step, model, text(rows)), passes.REPEATS, lambda taken: 1000 * taken)


def liger(name: str) -> Callable[[], Row]:
    call = partial(under_liger(make(name), "generate"), **text(), max_new_tokens=replay.STOCK_TOKENS)
    call()
    return lambda: {"Liger": replay.STOCK_TOKENS / seconds(call)}


def peers() -> None:
    cases: dict[tuple[str, ...], Case] = {
        (replay.BY_MODEL, "llama-1b"): partial(generate, "llama-1b"),
        (replay.BY_MODEL, "llama-8b"): partial(generate, "llama-8b"),
        (replay.BY_MODEL, "qwen3-0.6b, sampling"): partial(generate, "qwen3-0.6b", **CHAT),
        (replay.BY_MODEL, "flan-t5-base"): partial(generate, "flan-t5-base", "ForSeq2SeqLM"),
        (replay.BY_CALL, "llama-1b, batch 64"): partial(generate, "llama-1b", rows=64),
        (passes.FORWARDS, "bert-base, 1 x 128"): partial(forward, "bert-base"),
        (passes.FORWARDS, "bert-base, 256 x 256"): partial(forward, "bert-base", 256, 256),
        (passes.FORWARDS, "minilm, fp32, 1 x 32"): partial(forward, "minilm", 1, 32, dtype=torch.float32),
        (passes.STEPS, "bert-base, 32 x 128"): partial(step, "bert-base", "ForMaskedLM", 32),
    }
    if installed("liger-kernel"):
        cases[replay.BY_MODEL, "llama-1b", "Liger"] = partial(liger, "llama-1b")
    tables: dict[str, dict[str, Row]] = defaultdict(lambda: defaultdict(dict))
    for (title, label, *_), row in in_processes(cases).items():
        tables[title][label] |= row
    for title, rows in tables.items():
        report(title, rows, extends=True)


if __name__ == "__main__":
    main(__doc__, [peers])

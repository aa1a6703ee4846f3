"""A decode step in each format of quantised weights, beside the bf16 original. Real shapes, random weights."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fastpatch
from replay import copy_speed, prompts, step_bytes
from tables import report
from timing import Row, main, median_seconds
from workloads import in_block_fp8, in_four_bits, in_int4_groups, in_llm_int8, make

ROWS, PROMPT_TOKENS, STEPS = (1, 8, 32, 64), 32, 16
FORMATS: dict[str, Callable[..., Any]] = {
    "bf16": make,
    "NF4": in_four_bits,
    "int4 groups": in_int4_groups,
    "block FP8": in_block_fp8,
    "LLM.int8": in_llm_int8,
}


def step_seconds(model: Any, rows: int) -> float:
    """From the difference between two calls, in which the prompt cancels."""
    call = partial(model.generate, prompts(rows)["input_ids"][:, :PROMPT_TOKENS], do_sample=False)
    long, short = (partial(call, max_new_tokens=count) for count in (STEPS + 4, 4))
    for warm_up in long, short, long:
        warm_up()
    taken = median_seconds(long, 3) - median_seconds(short, 3)
    assert fastpatch.patch_report(model).replayed, fastpatch.patch_report(model).replay_reason
    return taken / STEPS


def row_of(model: Any, bandwidth: float) -> Row:
    fastpatch.patch_model(model, strict=True)
    steps = {rows: step_seconds(model, rows) for rows in ROWS}
    row: Row = {f"{rows} row{'s' * (rows > 1)}": 1000 * taken for rows, taken in steps.items()}
    return row | {"of the limit, one row": f"{step_bytes(model) / bandwidth / steps[1]:.1%}"}


def decode_steps(**overrides: Any) -> None:
    bandwidth, rows = copy_speed(), {}
    for name, build in FORMATS.items():
        rows[name] = row_of(build("llama-8b", **overrides), bandwidth)
        gc.collect()
        torch.cuda.empty_cache()
    report("A decode step of llama-8b, ms", rows)


if __name__ == "__main__":
    main(__doc__, [decode_steps])

"""What a job pays before its speed sets in: the first generate call, a new size, lengths never seen, and recordings."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fastpatch
from passes import train_step
from tables import report
from timing import Case, Row, in_processes, main, seconds
from workloads import make, text

NEW_TOKENS, _MOST_CALLS = 16, 500
_LENGTHS = range(100, 156)  # Stock takes the odd ones and fastpatch the even, so that cuBLAS has seen none before.


def first_calls(name: str) -> Callable[[], Row]:
    """Stock has run once, so CUDA's libraries are loaded. Each figure is a call's time beyond its repetition's."""
    model = make(name)

    def generate(rows: int, length: int) -> Callable[[], object]:
        inputs = {"input_ids": (tokens := text(rows, length)["input_ids"]), "attention_mask": torch.ones_like(tokens)}
        return lambda: model.generate(**inputs, max_new_tokens=NEW_TOKENS)

    def extra_ms(rows: int, length: int) -> float:
        call = generate(rows, length)
        return 1000 * (seconds(call) - min(seconds(call), seconds(call)))

    def measure() -> Row:
        return {
            "patch_model": 1000 * seconds(lambda: fastpatch.patch_model(model, strict=True)),
            "first call": extra_ms(1, 128),
            "new batch size": statistics.median(extra_ms(rows, 128) for rows in (2, 3, 4)),
            "new cache size": extra_ms(1, 600),
            "first past 16 rows": extra_ms(24, 128),
        }

    torch.backends.cuda.enable_cudnn_sdp(False)  # which would plan each step's length
    generate(1, 128)()
    torch.backends.cuda.enable_cudnn_sdp(True)
    return measure


def new_lengths(name: str, head: str, **options: int) -> Callable[[], Row]:
    """Stock runs without cuDNN's attention, which would plan each length for 50 ms."""
    model = make(name, head)

    @torch.no_grad()
    def median_ms(lengths: range) -> float:
        for _ in range(3):
            model(**text(1, lengths.stop), **options)
        return 1000 * statistics.median(seconds(partial(model, **text(1, length), **options)) for length in lengths)

    def measure() -> Row:
        torch.backends.cuda.enable_cudnn_sdp(False)
        stock = median_ms(_LENGTHS[1::2])
        torch.backends.cuda.enable_cudnn_sdp(True)
        fastpatch.patch_model(model, strict=True)
        return {"stock": stock, "fastpatch": median_ms(_LENGTHS[::2])}

    return measure


def recording(build: Callable[[], Any], use: str, rows: int, length: int) -> Callable[[], Row]:
    """What the report says of the process's first recording, and of one more for a shorter length."""
    model = fastpatch.patch_model(build().train(use == "training"), strict=True)

    def call(length: int) -> None:
        if use == "training":
            return train_step(model, text(rows, length))
        with torch.no_grad():
            model(**text(rows, length))

    def seconds_to_record(length: int) -> float:
        before = fastpatch.patch_report(model).replays[use]
        for _ in range(_MOST_CALLS):
            call(length)
            if (after := fastpatch.patch_report(model).replays[use]).replayed > before.replayed:
                return after.recording_seconds - before.recording_seconds
        raise RuntimeError(after.verdict)

    call(length)
    return lambda: {"the first": seconds_to_record(length), "another length": seconds_to_record(length - 32)}


def generation() -> None:
    rows: dict[str, Row] = {}
    for together in ("llama-1b", "qwen3-8b"), ("qwen3-30b-a3b",):
        rows |= in_processes({name: partial(first_calls, name) for name in together})
    report("extra time of generate, ms", rows)


def forwards() -> None:
    cases: dict[str, Case] = {
        "bert-base": partial(new_lengths, "bert-base", ""),
        "llama-1b": partial(new_lengths, "llama-1b", "ForCausalLM", logits_to_keep=1),
    }
    report("one row at a length never seen, ms", in_processes(cases))


def recordings() -> None:
    bert, llama = partial(make, "bert-base"), partial(make, "llama-1b")
    cases: dict[str, Case] = {
        "a forward of bert-base": partial(recording, partial(bert, ""), "forward", 1, 128),
        "a forward of llama-1b": partial(recording, llama, "forward", 1, 128),
        "a training step of bert-base": partial(
            recording, partial(bert, "ForMaskedLM", torch.float32), "training", 8, 128
        ),
    }
    report("a recording with its checks, s", in_processes(cases))


if __name__ == "__main__":
    main(__doc__, [generation, forwards, recordings])

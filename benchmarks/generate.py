"""Whole generate calls, 128 tokens in and 256 out, on models of real shapes with random weights."""

import gc
import itertools
import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fastpatch
from models import LLAMAS, T5_BASE, build, sharing_weights, tokens, under_liger
from tables import installed, report
from timing import device_ms, interleaved, main, noise, seconds

T5 = "flan-t5-base"
NEW_TOKENS = 256
EAGER_TOKENS = 64  # for the greedy figures of stock and Liger, which are slow and even
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}


def model_named(name: str) -> Any:
    if name in LLAMAS:
        return build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMAS[name]))
    return build(transformers.AutoModelForSeq2SeqLM, transformers.T5Config(**T5_BASE, decoder_start_token_id=0))


def timer(generate: Callable[..., Any], batch: int = 1, new: int = NEW_TOKENS, **options: Any) -> Callable[[], float]:
    return partial(seconds, partial(generate, tokens(batch, 128), eos_token_id=None, max_new_tokens=new, **options))


def serve_compiled(name: str, batch: int, pipe: Any) -> None:
    measure = timer(model_named(name).generate, batch, cache_implementation="static")
    pipe.send(measure())
    pipe.recv()
    pipe.send(interleaved({"": measure}, rounds=1)[""])


def compiled_seconds() -> dict[tuple[str, int], tuple[float, float]]:
    """The first and a later call under static cache + torch.compile, by model and batch size.

    Each has a process, so that they compile side by side. Then they are timed in turn. Together they take 75 GB.
    """
    context, peers = multiprocessing.get_context("spawn"), {}
    for case in [*itertools.product(LLAMAS, (1, 8, 64)), (T5, 1)]:
        pipe, theirs = context.Pipe()
        peers[case] = pipe, context.Process(target=serve_compiled, args=(*case, theirs), daemon=True)
        peers[case][1].start()
        theirs.close()  # so that a process that dies is noticed
    firsts, times = {case: pipe.recv() for case, (pipe, _) in peers.items()}, {}
    for case, (pipe, _) in peers.items():
        pipe.send("go")
        times[case] = firsts[case], pipe.recv()
    for _, process in peers.values():
        process.join()
    return times


def limit(model: Any) -> float:
    """Steps a second, if reading the weights of a step's linear layers at the speed of a copy were all."""
    layers = {model.lm_head, *(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))}
    layers -= {m for name, m in model.named_modules() if name.endswith(("EncDecAttention.k", "EncDecAttention.v"))}
    source = noise(2**30)
    copy_ms = interleaved({"": partial(device_ms, source.clone)}, rounds=11)[""]
    return 2 * source.nbytes / copy_ms * 1000 / sum(layer.weight.nbytes for layer in layers)


def compare(name: str, compiled: dict[tuple[str, int], tuple[float, float]]) -> None:
    stock = model_named(name)
    ours = fastpatch.patch_model(sharing_weights(stock), strict=True)
    cases: dict[str, tuple[int, dict[str, Any]]] = {"greedy": (1, {}), "sampling": (1, SAMPLING)}
    cases |= {f"batch {n}": (n, {}) for n in (8, 16, 64)} if name in LLAMAS else {"4 beams": (1, {"num_beams": 4})}
    rows: dict[str, dict[str, float | str]] = {label: {} for label in cases}

    eager = {"stock": stock.generate}
    if name in LLAMAS and installed("liger-kernel"):
        eager["Liger"] = under_liger(sharing_weights(stock), "generate")
    for label, time_taken in interleaved({n: timer(call, new=EAGER_TOKENS) for n, call in eager.items()}, 1).items():
        rows["greedy"][label] = EAGER_TOKENS / time_taken
    if "4 beams" in cases:
        rows["4 beams"]["stock"] = NEW_TOKENS / interleaved({"": timer(stock.generate, num_beams=4)}, 1)[""]

    for label, (batch, options) in cases.items():
        measure, row = timer(ours.generate, batch, **options), rows[label]
        first, later = measure(), statistics.median(measure() for _ in range(3 if batch == 1 else 1))
        assert fastpatch.patch_report(ours).replayed
        peer = None if options else compiled.get((name, batch))
        if peer:
            row["torch.compile"] = batch * NEW_TOKENS / peer[1]
        row["fastpatch"] = batch * NEW_TOKENS / later
        if label == "greedy":
            row["of the limit"] = f"{NEW_TOKENS / later / limit(stock):.1%}"
        row["first call, extra s"] = first - later
        if peer:
            row["torch.compile's"] = peer[0] - peer[1]
    report(f"{name} generate, tokens/s", rows)


def whole_calls() -> None:
    compiled = compiled_seconds()
    for name in (*LLAMAS, T5):
        compare(name, compiled)
        gc.collect()


if __name__ == "__main__":
    main(__doc__, [whole_calls])

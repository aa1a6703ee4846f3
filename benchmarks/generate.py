"""Whole generate calls, 128 tokens in and 256 out, on models of real shapes with random weights."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fastpatch
from models import LLAMAS, T5_BASE, build, sharing_weights, tokens, under_liger
from tables import installed, report
from timing import device_ms, interleaved, main, noise, seconds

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
    while pipe.recv():
        pipe.send(measure())


class Compiled:
    """Static cache + torch.compile, as generate sets them up. A process each, so that they compile side by side."""

    def __init__(self, name: str, batch: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=serve_compiled, args=(name, batch, theirs), daemon=True).start()

    def __call__(self) -> float:
        self.pipe.send(True)
        return self.pipe.recv()


def start_compiling(name: str) -> dict[int, Compiled]:
    return {batch: Compiled(name, batch) for batch in ((1, 8, 64) if name in LLAMAS else (1,))}


def limit(model: Any) -> float:
    """Steps a second, if reading the weights of a step's linear layers at the speed of a copy were all."""
    layers = {model.lm_head, *(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))}
    layers -= {m for name, m in model.named_modules() if name.endswith(("EncDecAttention.k", "EncDecAttention.v"))}
    source = noise(2**30)
    copy_ms = interleaved({"": partial(device_ms, source.clone)}, rounds=11)[""]
    return 2 * source.nbytes / copy_ms * 1000 / sum(layer.weight.nbytes for layer in layers)


def compare(name: str, compiled: dict[int, Compiled]) -> None:
    compile_seconds = {batch: peer.pipe.recv() for batch, peer in compiled.items()}
    stock = model_named(name)
    ours = fastpatch.patch_model(sharing_weights(stock), strict=True)
    cases: dict[str, tuple[int, dict[str, Any]]] = {"greedy": (1, {}), "sampling": (1, SAMPLING)}
    cases |= {f"batch {n}": (n, {}) for n in (4, 8, 16, 64)} if name in LLAMAS else {"4 beams": (1, {"num_beams": 4})}
    rows: dict[str, dict[str, float | str]] = {label: {} for label in cases}

    eager = {"stock": stock.generate}
    if name in LLAMAS and installed("liger-kernel"):
        eager["Liger"] = under_liger(sharing_weights(stock), "generate")
    for label, time_taken in interleaved({n: timer(call, new=EAGER_TOKENS) for n, call in eager.items()}, 1).items():
        rows["greedy"][label] = EAGER_TOKENS / time_taken
    if "4 beams" in cases:
        rows["4 beams"]["stock"] = NEW_TOKENS / interleaved({"": timer(stock.generate, num_beams=4)}, 1)[""]

    for label, (batch, options) in cases.items():
        timers = {"fastpatch": timer(ours.generate, batch, **options)}
        first = timers["fastpatch"]()
        if batch in compiled and not options:
            timers["torch.compile"] = compiled.pop(batch)
        times = interleaved(timers, rounds=3 if label in ("greedy", "sampling", "4 beams") else 1)
        rows[label] |= {contender: batch * NEW_TOKENS / time_taken for contender, time_taken in times.items()}
        rows[label]["first call, extra s"] = first - times["fastpatch"]
        if "torch.compile" in times:
            rows[label]["torch.compile's"] = compile_seconds[batch] - times["torch.compile"]
            timers["torch.compile"].pipe.send(False)
        rows[label]["report"] = fastpatch.patch_report(ours).replay_reason
    rows["greedy"]["limit"] = limit(stock)
    report(f"{name}, tokens/s", rows)


def llama_1b() -> None:
    compare("llama-1b", start_compiling("llama-1b"))


def llama_8b() -> None:
    compare("llama-8b", start_compiling("llama-8b"))


def flan_t5_base() -> None:
    compare("flan-t5-base", start_compiling("flan-t5-base"))


if __name__ == "__main__":
    main(__doc__, [llama_1b, flan_t5_base, llama_8b])

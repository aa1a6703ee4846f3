"""What replay gives each kind of model and call, and what its parts cost. Real shapes, random weights."""

import gc
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fastpatch
from fastpatch.ops.core.operands import plain_parts
from tables import report
from timing import WARM_UP, Case, Row, device_ms, host_us, in_processes, interleaved, main, median_seconds
from workloads import CHAT, in_four_bits, in_fp8, make, speech, text, with_lora

NEW_TOKENS, STOCK_TOKENS = 128, 16
BY_MODEL, BY_WEIGHT, BY_CALL = (f"generate by {x}, tokens/s" for x in ("model", "kind of weight", "kind of call"))
LLAMA, T5 = partial(make, "llama-1b"), partial(make, "flan-t5-base", "ForSeq2SeqLM")
_UNREAD = ("encoder.", "embed", "shared.", "wte", "wpe")  # a step reads a row of these weights, or none


def prompts(rows: int) -> dict[str, torch.Tensor]:
    return {"input_ids": text(rows)["input_ids"]}


def in_threads(count: int, call: Callable[[], Any]) -> None:
    threads = [threading.Thread(target=call) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def step_bytes(model: Any) -> float:
    """Of the weights that a step must read: of experts, the chosen ones."""
    head, chosen = model.get_output_embeddings().weight, getattr(model.config, "num_experts_per_tok", 0)
    total = head.nbytes
    for name, weight in model.named_parameters():
        if weight is not head and not any(part in name for part in _UNREAD):
            share = chosen / len(weight) if ".experts." in name else 1
            total += share * sum(x.nbytes for x in plain_parts(weight))
    return total


def copy_speed() -> float:
    """Bytes read and written a second."""
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes * 1000 / min(device_ms(lambda: target.copy_(source)) for _ in range(5))


def decoding(
    build: Callable[[], Any],
    inputs: Callable[[], Any] = text,
    threads: int = 0,
    new: int = NEW_TOKENS,
    has_limit: bool = True,
    **options: Any,
) -> Callable[[], Row]:
    """Stock is slow and even, so it is timed on a few tokens."""
    model, given, few = build(), inputs(), min(STOCK_TOKENS, new)
    rows = len(next(iter(given.values())))

    def rate(count: int, repeats: int) -> float:
        call = partial(model.generate, **given, max_new_tokens=count, **options)
        return rows * count / median_seconds(partial(in_threads, threads, call) if threads else call, repeats)

    def measure() -> Row:
        ours = rate(new, 5)
        assert fastpatch.patch_report(model).replayed, fastpatch.patch_report(model).replay_reason
        fastpatch.unpatch_model(model)
        row = {"stock": rate(few, 1), "fastpatch": ours}
        return row | ({"of the limit": f"{ours * step_bytes(model) / copy_speed():.1%}"} if has_limit else {})

    rate(few, 1)
    fastpatch.patch_model(model, strict=True)
    rate(new, WARM_UP)
    torch.cuda.empty_cache()
    return measure


def calls() -> None:
    llama, t5 = (partial(decoding, build, has_limit=False) for build in (LLAMA, T5))
    bart, beams = partial(make, "bart-large", "ForSeq2SeqLM"), {"num_beams": 4, "no_repeat_ngram_size": 3}
    cases = {
        "llama-1b, sampling with a repetition penalty": partial(llama, **CHAT, repetition_penalty=1.1),
        "llama-1b, 4 beams": partial(llama, num_beams=4),
        "llama-1b, prompt lookup": partial(llama, prompt_lookup_num_tokens=5),
        "llama-1b, each of 4 threads, 32 tokens": partial(llama, threads=4, new=32),
        **{f"llama-1b, batch {n}": partial(llama, partial(prompts, n)) for n in (8, 64)},
        "flan-t5-base, 4 beams": partial(t5, **beams),
        "bart-large, 800 in, 4 beams": partial(decoding, bart, partial(text, 1, 800), has_limit=False, **beams),
    }
    report(BY_CALL, in_processes(cases))


def short_calls() -> None:
    """One after the other: on a GPU that others keep busy, a prompt's graph would seem to save nothing."""
    builders = {"llama-1b": LLAMA, "flan-t5-base": T5}
    rows = {name: decoding(build, new=8, has_limit=False)() for name, build in builders.items()}
    report("generate of 8 new tokens, tokens/s", rows)


def models() -> None:
    def case(name: str, **options: Any) -> Case:
        return partial(decoding, partial(make, name), **options)

    whisper = partial(make, "whisper-small", "ForSpeechSeq2Seq", torch.half)
    small = {
        "gpt2": case("gpt2"),
        "flan-t5-base": partial(decoding, T5),
        "whisper-small, fp16, 30 s in": partial(decoding, whisper, speech),
        "qwen2.5-0.5b, sampling with a penalty": case("qwen2.5-0.5b", **CHAT, repetition_penalty=1.1),
        **{f"{name}, sampling": case(name, **CHAT) for name in ("qwen3-0.6b", "gemma3-1b")},
        **{name: case(name) for name in ("llama-1b", "lfm2-1.2b", "qwen3.5-4b", "llama-8b")},
    }
    large = {"qwen3-8b, sampling": case("qwen3-8b", **CHAT), "gpt-oss-20b": case("gpt-oss-20b")}
    report(BY_MODEL, in_processes(small) | in_processes(large) | in_processes({"qwen3-30b-a3b": case("qwen3-30b-a3b")}))


def weights() -> None:
    builders = {
        "llama-1b, fp32": partial(LLAMA, dtype=torch.float32),
        "flan-t5-base, fp32": partial(T5, dtype=torch.float32),
        "llama-1b, LoRA": partial(with_lora, LLAMA),
        "llama-1b, FP8": partial(in_fp8, "llama-1b"),
        "llama-1b, NF4": partial(in_four_bits, "llama-1b"),
        "llama-1b, NF4 and LoRA": partial(with_lora, partial(in_four_bits, "llama-1b")),
        "llama-8b, NF4": partial(in_four_bits, "llama-8b"),
    }
    report(BY_WEIGHT, in_processes({label: partial(decoding, build) for label, build in builders.items()}))


def parts() -> None:
    rows: dict[str, dict[str, float]] = {}
    for name, head in ("bert-base", ""), ("llama-8b", "ForCausalLM"):
        model = fastpatch.patch_model(make(name, head))
        tokens = torch.ones(1, 8, dtype=torch.long, device="cuda")
        with torch.no_grad():
            for _ in range(100):
                model(tokens)
        guards = model.forward.graphs["forward"].states[0].guards
        assert guards.hold()
        measures = {f"checking the guards of {name}": guards.hold, f"pinning the weights of {name}": guards.pin}
        times = interleaved({label: partial(host_us, call, 20) for label, call in measures.items()}, 15)
        rows |= {label: {"µs": us} for label, us in times.items()}
        del model, guards, measures
        gc.collect()

    # Few words may be chosen, and all are in the prompt, so most steps find a draft.
    model = fastpatch.patch_model(make("llama-1b"), strict=True)
    words = {"suppress_tokens": list(range(100, model.config.vocab_size)), "eos_token_id": None}
    for options in {}, {"prompt_lookup_num_tokens": 5}:
        model.generate(torch.arange(128, device="cuda")[None] % 100, max_new_tokens=16, **words, **options)
    (slot,) = model.generate.graphs.states[0].slots

    def step_us(step: Any) -> float:
        slot.entry.cache.set_length(192)
        return 1000 * device_ms(lambda: [step.run() for _ in range(8)]) / 8

    steps = {layout.width: step for layout, step in slot.entry.steps.items()}
    named = {"a step of llama-1b": steps[1], "a step that checks five drafted tokens": steps[8]}
    rows |= {
        name: {"µs": us} for name, us in interleaved({n: partial(step_us, s) for n, s in named.items()}, 9).items()
    }
    report("parts of a replayed call", rows)


if __name__ == "__main__":
    main(__doc__, [models, weights, calls, short_calls, parts])

"""What replay gives each kind of model and call, and what its parts cost. Real shapes, random weights."""

import gc
import statistics
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fastpatch
from fastpatch.graphs.guards import Guards
from models import LLAMAS, T5_BASE, build, tokens
from tables import report
from timing import device_ms, host_us, interleaved, main, seconds

NEW_TOKENS, STOCK_TOKENS = 128, 16
PENALISED = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}


def llama(name: str = "llama-1b") -> Any:
    return build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMAS[name]))


def seq2seq_sizes(width: int, heads: int) -> dict[str, int]:
    sides = {"layers": 12, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{side}_{name}": n for name, n in sides.items() for side in ("encoder", "decoder")}


def in_threads(count: int, call: Callable[[], Any]) -> None:
    threads = [threading.Thread(target=call) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def rates(
    model: Any, prompt: torch.Tensor, threads: int = 0, new: int = NEW_TOKENS, **options: Any
) -> dict[str, float]:
    """Stock is slow and even, so it is timed on a few tokens."""

    def timed(count: int) -> float:
        call = partial(model.generate, prompt, max_new_tokens=count, **options)
        return seconds(partial(in_threads, threads, call) if threads else call)

    timed(STOCK_TOKENS)
    stock = STOCK_TOKENS / timed(STOCK_TOKENS)
    fastpatch.patch_model(model, strict=True)
    first, later = timed(new), statistics.median(timed(new) for _ in range(3))
    assert fastpatch.patch_report(model).replayed
    fastpatch.unpatch_model(model)
    return {"stock": stock, "fastpatch": new / later, "first call, extra s": first - later}


def calls() -> None:
    model, text, endless = llama(), tokens(1, 128), {"eos_token_id": None}
    rows = {
        "llama-1b, greedy": rates(model, text, **endless),
        "llama-1b, sampling with a repetition penalty": rates(model, text, **endless, **PENALISED),
        "llama-1b, 4 beams": rates(model, text, **endless, num_beams=4),
        "llama-1b, prompt lookup": rates(model, text, **endless, prompt_lookup_num_tokens=5),
        "llama-1b, each of 4 threads, 32 tokens": rates(model, text, threads=4, new=32, **endless),
    }
    seq2seq = transformers.AutoModelForSeq2SeqLM
    model = build(seq2seq, transformers.T5Config(**T5_BASE, decoder_start_token_id=0))
    rows["flan-t5-base, greedy"] = rates(model, text, **endless)
    rows["flan-t5-base, 4 beams"] = rates(model, text, **endless, num_beams=4, no_repeat_ngram_size=3)
    model = build(seq2seq, transformers.BartConfig(**seq2seq_sizes(1024, 16)))
    rows["bart-large, 800 in, 4 beams"] = rates(
        model, tokens(1, 800), **endless, num_beams=4, no_repeat_ngram_size=3, forced_eos_token_id=None
    )
    model = build(transformers.AutoModelForSpeechSeq2Seq, transformers.WhisperConfig(**seq2seq_sizes(768, 12)))
    speech = torch.randn(1, 80, 3000, device="cuda", dtype=torch.bfloat16)
    rows["whisper-small, 30 s in"] = rates(model, speech, suppress_tokens=[model.generation_config.eos_token_id])
    report("generate by kind of call, tokens/s", rows)


def parts() -> None:
    rows: dict[str, dict[str, float]] = {}
    bert = partial(build, transformers.AutoModel, transformers.BertConfig())
    for name, make in {"bert-base": bert, "llama-8b": partial(llama, "llama-8b")}.items():
        model = fastpatch.patch_model(make())
        guards = Guards(model, model.device)
        assert guards.hold()
        measures = {f"checking the guards of {name}": guards.hold, f"pinning the weights of {name}": guards.pin}
        times = interleaved({label: partial(host_us, call, 20) for label, call in measures.items()}, 15)
        rows |= {label: {"µs": us} for label, us in times.items()}
        del model, guards, measures
        gc.collect()

    # Few words may be chosen, and all are in the prompt, so most steps find a draft.
    model = fastpatch.patch_model(llama(), strict=True)
    words = {"suppress_tokens": list(range(100, model.config.vocab_size)), "eos_token_id": None}
    for options in {}, {"prompt_lookup_num_tokens": 5}:
        model.generate(torch.arange(128, device="cuda")[None] % 100, max_new_tokens=16, **words, **options)
    (lease,) = model.generate.graphs.shelf._idle

    def step_us(step: Any) -> float:
        lease.entry.cache.set_length(192)
        return 1000 * device_ms(lambda: [step.run() for _ in range(8)]) / 8

    steps = {layout.width: step for layout, step in lease.entry.steps.items()}
    named = {"a step of llama-1b": steps[1], "a step that checks five drafted tokens": steps[8]}
    rows |= {
        name: {"µs": us} for name, us in interleaved({n: partial(step_us, s) for n, s in named.items()}, 9).items()
    }
    report("parts of a replayed call", rows)


if __name__ == "__main__":
    main(__doc__, [calls, parts])

"""Whole models of real shapes with random weights: stock, patched, and under Liger if it is installed."""

import copy
import gc
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import fastpatch
from tables import installed, report
from timing import device_ms, host_us, interleaved, main

T5_BASE = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**17}
LLAMAS = {
    "llama-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def build(auto_class: Any, config: Any, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(device):
        return auto_class.from_config(config, dtype=dtype).eval().requires_grad_(False)


def sharing_weights(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def tokens(*shape: int, device: str = "cuda") -> Tensor:
    return torch.randint(32000, shape, device=device)


def time_and_memory(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, dict[str, float | str]]:
    """Memory is the peak of the first call, weights included: torch does not count what a replayed graph uses."""
    peaks = {}
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        call()
        peaks[name] = torch.cuda.max_memory_allocated() / 1e9
    times = interleaved({name: partial(device_ms, call) for name, call in calls.items()}, rounds)
    return {name: {"ms": times[name], "GB": peaks[name]} for name in calls}


def t5_encoder() -> None:
    stock = build(transformers.AutoModelForTextEncoding, transformers.T5Config(**T5_BASE))
    ours, contiguous = fastpatch.patch_model(sharing_weights(stock), strict=True), sharing_weights(stock)
    first = contiguous.encoder.block[0].layer[0].SelfAttention
    first.compute_bias = lambda *args, bias=first.compute_bias, **kwargs: bias(*args, **kwargs).contiguous()

    ids = tokens(8, 2048)
    mask = torch.arange(2048, device="cuda") < torch.linspace(2048, 1024, 8, device="cuda")[:, None]
    models = {"stock": stock, "stock, contiguous bias": contiguous, "fastpatch": ours}
    calls = {name: partial(model, ids) for name, model in models.items()}
    calls |= {f"{name}, padded": partial(model, ids, mask) for name, model in models.items()}
    calls["fastpatch, 1 x 32768"] = partial(ours, tokens(1, 32768))
    report("flan-t5-base encoder, 8 x 2048", time_and_memory(calls, rounds=9))


def under_liger(model: nn.Module, method: str = "__call__") -> Callable[..., Any]:
    """Liger also swaps globals of the Llama module, which must be in force for its own calls alone."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    stock, forward = dict(vars(modeling_llama)), modeling_llama.LlamaForCausalLM.forward
    apply_liger_kernel_to_llama(model=model)
    swapped = dict(vars(modeling_llama))
    vars(modeling_llama).update(stock)
    modeling_llama.LlamaForCausalLM.forward = forward

    def call(*args: Any, **kwargs: Any) -> Any:
        vars(modeling_llama).update(swapped)
        try:
            return getattr(model, method)(*args, **kwargs)
        finally:
            vars(modeling_llama).update(stock)

    return call


def prefill() -> None:
    for name, shape in LLAMAS.items():
        stock = build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**shape))
        models = {"stock": stock, "fastpatch": fastpatch.patch_model(sharing_weights(stock), strict=True)}
        if installed("liger-kernel"):
            models["Liger"] = under_liger(sharing_weights(stock))
        ids = tokens(1, 8192)
        mask = torch.arange(2048, device="cuda") >= torch.linspace(0, 1024, 4, device="cuda")[:, None]
        calls = {label: partial(model, ids, logits_to_keep=1) for label, model in models.items()}
        padded = {"input_ids": ids.view(4, -1), "attention_mask": mask, "logits_to_keep": 1}
        calls |= {f"{label}, 4 x 2048 padded": partial(model, **padded) for label, model in models.items()}
        report(f"{name} prefill, 8192 tokens", time_and_memory(calls, rounds=7))
        del stock, models, calls
        gc.collect()  # a patched generate refers to its model


def patch_time() -> None:
    """Needs no GPU: patching never reads a weight. Run it first, to count what is done once for each process."""
    times = {}
    for label, kinds in [("norms", ["rms_norm"]), ("everything", None)]:
        model = build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMAS["llama-8b"]), "meta")
        start = time.perf_counter()
        fastpatch.patch_model(model, kinds=kinds)
        times[label] = time.perf_counter() - start
    report("Patching llama-8b", {"s": times}, on_cpu=True)


def on_cpu() -> None:
    torch.set_num_threads(2)
    small_llama = transformers.LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3
    )
    rows = {}
    for name, auto_class, config in [
        ("t5-small", transformers.AutoModelForSeq2SeqLM, transformers.T5Config(decoder_start_token_id=0)),
        ("llama-135m", transformers.AutoModelForCausalLM, small_llama),
    ]:
        stock = build(auto_class, config, "cpu", torch.float32)
        models = {"stock": stock, "fastpatch": fastpatch.patch_model(sharing_weights(stock))}
        for length, new in [(512, 1), (16, 16)]:
            options = {"inputs": tokens(1, length, device="cpu"), "min_new_tokens": new, "max_new_tokens": new}
            calls = {label: partial(host_us, partial(model.generate, **options), 1) for label, model in models.items()}
            times = {label: value / 1000 for label, value in interleaved(calls, rounds=21).items()}
            rows[f"{name}, {length} in, {new} out"] = {**times, "ratio": times["fastpatch"] / times["stock"]}
    report("generate on the CPU, fp32, ms", rows, on_cpu=True)


if __name__ == "__main__":
    with torch.no_grad():
        main(__doc__, [patch_time, t5_encoder, prefill, on_cpu])

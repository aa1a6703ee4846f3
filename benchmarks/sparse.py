"""Sparse attention beside FlexAttention and dense attention. Random data needs max_density to be sparse at all."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import fastpatch
from fastpatch import SparseAttentionConfig, ops
from fastpatch.ops.sparse import attention as sparse
from fastpatch.ops.sparse.block_attention import block_attention
from models import LLAMAS, build, sharing_weights, tokens
from tables import report
from timing import device_ms, interleaved, main, noise, seconds

HEADS, KV_HEADS, SIZE = 32, 8, 128
DENSITIES = (0.1, 0.33)
RECORDING_STEPS, TIMED_STEPS = 8, 66  # the second is two rounds of scored and unscored steps


def operands(length: int) -> list[Tensor]:
    return [noise(1, length, heads, SIZE).transpose(1, 2) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def flex(q: Tensor, k: Tensor, v: Tensor, lists: Tensor) -> Callable[[], Tensor]:
    """On its own blocks of 128: the first, the diagonal and random ones, as many keys in all as our lists have."""
    index = torch.arange(lists.shape[2], device="cuda", dtype=torch.int32)
    counts = (lists[..., 0] + index % 2) // 2 - 1  # besides the diagonal one
    rank = torch.rand(1, HEADS, len(index), len(index), device="cuda") - (index == 0) * 1.0
    kept = rank.where(index < index[:, None], 2).argsort(-1).argsort(-1) < counts[..., None]
    full = (~kept).byte().argsort(dim=-1, stable=True).int()
    diagonal = index[:, None].expand_as(full).contiguous()
    mask = BlockMask.from_kv_blocks(
        torch.ones_like(counts), diagonal, counts, full, mask_mod=lambda b, h, query, key: query >= key
    )
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask, enable_gqa=True)


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def kernel() -> None:
    rows: dict[str, dict[str, float | str]] = {}
    for length, density in itertools.product((32768, 131072), DENSITIES):
        q, k, v = operands(length)
        config, before = SparseAttentionConfig(max_density=density), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        lists = sparse.select(q, k, None, SIZE**-0.5, config)[1]
        scratch = torch.cuda.max_memory_allocated() - before
        calls = {
            "kernel": partial(block_attention, q, k, v, None, lists, SIZE**-0.5, True),
            "FlexAttention": flex(q, k, v, lists),
            "pooling + selection + kernel": partial(ops.sparse_attention, q, k, v, config),
            "cuDNN, dense": partial(cudnn, q, k, v),
        }
        rows[f"{length} tokens, max_density {density}"] = {
            "density": f"{lists[..., 0].sum() / lists[..., 1].sum():.3f}",
            **interleaved({name: partial(device_ms, call) for name, call in calls.items()}, rounds=5),
            "scratch, GB": scratch / 1e9,
        }
        del q, k, v, lists, calls
    report(f"Causal attention, {HEADS} heads and {KV_HEADS} KV heads of {SIZE}, ms", rows)


def break_even() -> None:
    """Calls that follow each other, host time included, at about the density that prose gives at these lengths."""
    rows = {}
    for length in (2048, 4096, 8192, 16384):
        tensors, config = operands(length), SparseAttentionConfig(max_density=0.45, min_length=0)
        calls = {"sparse": partial(ops.sparse_attention, *tensors, config), "cuDNN, dense": partial(cudnn, *tensors)}
        twenty = {name: partial(seconds, lambda call=call: [call() for _ in range(20)]) for name, call in calls.items()}
        rows[f"{length} tokens"] = {name: 1000 * total / 20 for name, total in interleaved(twenty, rounds=5).items()}
    report("Prefill attention at max_density 0.45, ms", rows)


class Clock:
    """A streamer. It hears the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def first_and_later_tokens(model: Any, prompt: Tensor, new: int) -> dict[str, float | str]:
    model.generate(prompt, max_new_tokens=new, eos_token_id=None, streamer=(clock := Clock()))
    first, *later = (1000 * (end - start) for start, end in itertools.pairwise(clock.times))
    found = fastpatch.patch_report(model)
    densities = {"prefill density": found.prefill_density, "decode density": found.decode_density}
    times = {"prefill": first} | ({"decode step": statistics.mean(later[RECORDING_STEPS:])} if later else {})
    return times | {name: f"{density:.3f}" for name, density in densities.items() if density}


def llama_8b() -> None:
    """Prefill is the time to a generate call's first token, and a decode step the mean of later ones."""
    stock = build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMAS["llama-8b"]))
    configs = {"dense": None, "sparse, defaults": True}
    configs |= {f"max_density {density}": SparseAttentionConfig(max_density=density) for density in DENSITIES}
    rows = {}
    for length in (32768, 131072):
        prompt = tokens(1, length)
        for name, config in {"stock": None, **configs}.items():
            if length > 32768 and name not in ("dense", "max_density 0.33"):  # each takes up to 12 s
                continue
            model = sharing_weights(stock)
            if name != "stock":
                fastpatch.patch_model(model, sparse_attention=config, strict=True)
            depth, model.config.num_hidden_layers = model.config.num_hidden_layers, 1  # one layer warms up
            model(prompt, logits_to_keep=1, use_cache=False)
            model.config.num_hidden_layers = depth
            new = 1 if name == "stock" else 1 + RECORDING_STEPS + TIMED_STEPS
            rows[f"{length} tokens, {name}"] = first_and_later_tokens(model, prompt, new)
            fastpatch.unpatch_model(model)
    report("llama-8b on long prompts, ms", rows)


if __name__ == "__main__":
    with torch.no_grad():
        main(__doc__, [kernel, break_even, llama_8b])

"""A training step's forward and backward pass, on models of real shapes with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers
from torch import nn

import fastpatch
from models import LLAMAS, T5_BASE, build, sharing_weights, time_and_memory, tokens, under_liger
from tables import installed, report
from timing import main


def step(call: Callable[..., Any], weights: list[nn.Parameter], **inputs: Any) -> None:
    call(**inputs).loss.backward()
    for weight in weights:
        weight.grad = None


def llama_1b() -> None:
    config = transformers.LlamaConfig(**LLAMAS["llama-1b"])
    stock = build(transformers.AutoModelForCausalLM, config).train().requires_grad_()
    models = {"stock": stock, "fastpatch": fastpatch.patch_model(sharing_weights(stock), strict=True)}
    models["fastpatch, fused loss"] = fastpatch.patch_model(sharing_weights(stock), fused_loss=True)
    if installed("liger-kernel"):
        models["Liger"] = under_liger(sharing_weights(stock))
    ids = tokens(8, 1024)
    calls = {
        name: partial(step, model, list(stock.parameters()), input_ids=ids, labels=ids)
        for name, model in models.items()
    }
    report("llama-1b training, 8 x 1024", time_and_memory(calls, rounds=9))


def flan_t5_base() -> None:
    config = transformers.T5Config(**T5_BASE, decoder_start_token_id=0)
    stock = build(transformers.AutoModelForSeq2SeqLM, config).train().requires_grad_()
    models = {"stock": stock, "fastpatch": fastpatch.patch_model(sharing_weights(stock), strict=True)}
    inputs = {"input_ids": tokens(8, 1024), "labels": tokens(8, 256)}
    calls = {name: partial(step, model, list(stock.parameters()), **inputs) for name, model in models.items()}
    report("flan-t5-base training, 8 x (1024 in, 256 out)", time_and_memory(calls, rounds=9))


if __name__ == "__main__":
    main(__doc__, [flan_t5_base, llama_1b])

"""Time generate, stock against patched."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import TYPE_CHECKING

import torch

from fastpatch.cli import loading
from fastpatch.cli.greedy import greedy_tokens
from fastpatch.cli.output import Outcome, progress, table
from fastpatch.inspection import patch_report
from fastpatch.patcher import patch_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ROUNDS = 3
LABELS = {
    "prefill_ms": "prefill, ms",
    "decode_tokens_per_s": "decode, tokens/s",
    "first_call_s": "first call, s",
    "later_call_s": "later calls, s",
    "peak_memory_gb": "peak memory, GB",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--random-weights", action="store_true", help="read only the config")
    for flag, minimum, default in (("--batch", 1, 1), ("--prompt-tokens", 1, 128), ("--new-tokens", 8, 128)):
        parser.add_argument(flag, type=loading.at_least(minimum), default=default, help="default: %(default)s")


def _seconds(model: PreTrainedModel, prompt: torch.Tensor, new_tokens: int) -> float:
    options = {}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 0  # a config alone may not have one
    start = time.perf_counter()
    greedy_tokens(model, prompt, new_tokens, **options).cpu()  # the copy waits for the device
    return time.perf_counter() - start


def _measure(name: str, model: PreTrainedModel, prompt: torch.Tensor, new_tokens: int) -> dict[str, float | None]:
    if prompt.is_cuda:
        torch.cuda.reset_peak_memory_stats(prompt.device)
    progress(f"{name}: first call")
    first, rounds = _seconds(model, prompt, new_tokens), []
    for index in range(ROUNDS):
        progress(f"{name}: round {index + 1} of {ROUNDS}")
        rounds.append((_seconds(model, prompt, 1), _seconds(model, prompt, new_tokens)))
    prefill, whole = map(statistics.median, zip(*rounds, strict=True))
    return {
        "prefill_ms": 1000 * prefill,
        "decode_tokens_per_s": len(prompt) * (new_tokens - 1) / (whole - prefill) if whole > prefill else None,
        "first_call_s": first,
        "later_call_s": whole,
        "peak_memory_gb": torch.cuda.max_memory_allocated(prompt.device) / 1e9 if prompt.is_cuda else None,
    }


def run(args: argparse.Namespace) -> Outcome:
    config = loading.config(args)
    if (room := loading.room_after(config, args.prompt_tokens)) and args.new_tokens > room:
        raise ValueError(f"--new-tokens: expected at most the {room} positions that are left, got {args.new_tokens}")
    if args.random_weights:
        progress(f"building {args.model} on {args.device}")
    model = loading.random_model(args, config, args.device) if args.random_weights else loading.model(args, config)
    shape, vocabulary = (args.batch, args.prompt_tokens), model.get_input_embeddings().num_embeddings
    # Special tokens sit at either end of the vocabulary.
    prompt = torch.randint(vocabulary // 4, vocabulary // 2, shape, generator=torch.Generator().manual_seed(0))
    prompt = prompt.to(model.device)
    _seconds(model, prompt[:, :8], 2)  # so that stock's first call is not charged for starting the device's libraries
    stock = _measure("stock", model, prompt, args.new_tokens)
    patched = _measure("patched", patch_model(model), prompt, args.new_tokens)

    report, dtype = patch_report(model), str(model.dtype).removeprefix("torch.")
    settings = {name: getattr(args, name) for name in ("batch", "prompt_tokens", "new_tokens")}
    facts = {name: getattr(report, name) for name in ("backend", "backend_reason", "replayed", "replay_reason")}
    rows = [
        [label, *("-" if x[name] is None else f"{x[name]:.2f}" for x in (stock, patched))]
        for name, label in LABELS.items()
    ]
    lines = [
        f"{type(model).__name__} in {dtype}: batch {args.batch}, {args.prompt_tokens} tokens in, {args.new_tokens} out",
        f"backend {report.backend} ({report.backend_reason})",
        f"{'' if report.replayed else 'not replayed: '}{report.replay_reason}",
        table([["", "stock", "patched"], *rows]),
    ]
    return Outcome({"dtype": dtype, **settings, **facts, "stock": stock, "patched": patched}, "\n".join(lines))

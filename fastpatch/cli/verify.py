"""Check the patched model's answers against stock's, and against a run in higher precision."""

from __future__ import annotations

import argparse
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch

from fastpatch.cli import loading
from fastpatch.cli.greedy import greedy_tokens
from fastpatch.cli.output import Outcome, progress, table
from fastpatch.inspection import patch_report
from fastpatch.patcher import patch_model
from fastpatch.verification import verify

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TEXT = (
    "The ferry left at seven, an hour before the fog lifted. On deck, two surveyors argued about whether the old "
    "lighthouse stood 41 or 43 metres above the tide, and agreed to measure it again. By noon the wind had turned "
    "north, the instruments were packed away, and neither of them would say what they had found."
)
NEW_TOKENS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--text", default=TEXT, help="the input; default: a short paragraph")
    parser.add_argument("--reference-on-cpu", action="store_true", help="keep the higher-precision copy off the GPU")


def padded_batch(model: PreTrainedModel, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """A batch of two copies of `tokens`. A third of the second is masked, on the side where this model pads."""
    tokens = tokens.repeat(2, 1).to(model.device)
    mask, is_seq2seq = torch.ones_like(tokens), model.config.is_encoder_decoder
    mask[1, : tokens.shape[1] // 3] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask if model.can_generate() and not is_seq2seq else mask.flip(1)}
    return inputs | {"decoder_input_ids": tokens} if is_seq2seq else inputs


def run(args: argparse.Namespace) -> Outcome:
    config = loading.config(args, generates=False)
    tokens = loading.tokenizer(args)(args.text, return_tensors="pt", verbose=False)["input_ids"].to(args.device)
    count = min(NEW_TOKENS, loading.room_after(config, tokens.shape[1]) or NEW_TOKENS)
    model = loading.model(args, config)
    model = model if model.can_generate() else model.base_model  # a classifier gives too few values to judge
    progress("running stock, patched and in higher precision")
    expected = greedy_tokens(model, tokens, count)[0] if model.can_generate() else None
    report = patch_report(patch_model(model))
    result = verify(model, padded_batch(model, tokens), reference_device="cpu" if args.reference_on_cpu else None)

    data = asdict(result) | {"backend": report.backend, "generated_tokens": None, "generated_alike": None}
    data["patched_error"] = result.patched_error if math.isfinite(result.patched_error) else None
    rows = [
        ["backend", f"{report.backend} ({report.backend_reason}), {len(report.patched)} modules patched"],
        ["stock's error", f"{result.stock_error:.2e}"],
        ["patched error", f"{result.patched_error:.2e} (allowed: {result.allowed_error:.2e})"],
    ]
    if result.token_agreement is not None:
        rows.append(["same top token", f"{result.token_agreement:.1%} of positions"])
    if expected is not None:
        alike = int((greedy_tokens(model, tokens, count)[0] == expected).cumprod(0).sum())
        data |= {"generated_tokens": len(expected), "generated_alike": alike}
        rows.append(["same greedy text", f"the first {alike} of {len(expected)} tokens"])
    rows.append(["result", "passed" if result.passed else f"FAILED, first at {result.first_difference}"])
    return Outcome(data, table(rows), result.passed)

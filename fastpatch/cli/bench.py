"""Time generate, or a forward of a model that does not generate, stock against patched."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fastpatch.cli import arguments, capacity, inputs, limit, mistakes, timing
from fastpatch.cli.greedy import greedy_tokens
from fastpatch.cli.inputs import Example
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import Outcome, note, progress, table
from fastpatch.inspection import patch_report
from fastpatch.passes.graphs import CALLS_TO_RECORD
from fastpatch.patcher import patch_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOKENS = 128  # in and out, by default
ROUNDS = 3
# After the first call. A decode step replays within that, and a forward once its eager calls have paid for a graph.
GENERATE_WARM_UPS, FORWARD_WARM_UPS, WARM_UP_SECONDS = 1, CALLS_TO_RECORD + 3, 10
ROUND_SECONDS, MOST_REPEATS = 0.1, 20  # a round of short forwards holds several
ROWS = {
    "prefill_ms": ("prefill, ms", ".2f"),
    "decode_tokens_per_s": ("decode, tokens/s", ".2f"),
    "forward_ms": ("forward, ms", ".2f"),
    "share_of_limit": ("share of the limit", ".1%"),
    "first_call_s": ("first call, s", ".2f"),
    "later_call_s": ("later calls, s", ".2f"),
    "peak_memory_gb": ("peak memory, GB", ".2f"),
}


@dataclass(kw_only=True)
class Figures:
    prefill_ms: float | None = None
    decode_tokens_per_s: float | None = None
    forward_ms: float | None = None
    share_of_limit: float | None = None
    first_call_s: float
    later_call_s: float
    peak_memory_gb: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_for_running(parser)
    arguments.add_cuda_graphs(parser)
    parser.add_argument("--random-weights", action="store_true", help="read only the config")
    parser.add_argument("--batch", type=arguments.at_least(1), default=1, help="default: %(default)s")
    parser.add_argument("--prompt-tokens", type=arguments.at_least(1), help=f"for text alone; default: {TOKENS}")
    parser.add_argument("--new-tokens", type=arguments.at_least(8), help=f"for generate; default: {TOKENS}")


def _example(checkpoint: Checkpoint, args: argparse.Namespace) -> Example:
    """A batch of inputs."""
    model = checkpoint.skeleton
    needs_media = inputs.given_media(args, model) or not capacity.runs_on_text_alone(model)
    if needs_media and (row := inputs.best_available(checkpoint, args, None, config_only=args.random_weights)):
        if args.prompt_tokens:
            note("--prompt-tokens is not used, as the input is not text alone")
        return row._replace(inputs=inputs.repeated(row.inputs, args.batch))
    positions = capacity.positions(model) or math.inf
    length = args.prompt_tokens or (TOKENS if positions > TOKENS else int(positions) // 2)
    capacity.room_after(model, length)  # before the tokens are made, which may be too many
    tokens = inputs.random_tokens(capacity.vocabulary(model), args.batch, length)
    if model.config.is_encoder_decoder and not model.can_generate():
        tokens[:, -1] = model.config.eos_token_id or 0  # its classifier reads the state of this token
    return inputs.of_tokens(tokens)


def _new_tokens(model: PreTrainedModel, asked: int | None, prompt_tokens: int) -> int | None:
    room = capacity.room_after(model, prompt_tokens)
    if not model.can_generate():
        if asked:
            note("--new-tokens is not used, as the model does not generate")
        return None
    count = asked or max(min(TOKENS, room or TOKENS), 2)
    if room and count > room:
        raise ValueError(f"--new-tokens: expected at most the {room} positions that are left, got {count}")
    return count


def _time_generate(name: str, generate: Callable[[int], Any], count: int, args: argparse.Namespace) -> Figures:
    def seconds(new_tokens: int) -> float:
        return timing.seconds(partial(generate, new_tokens), args.device)

    progress(f"{name}: first calls")
    first, rounds = seconds(count), []
    for new_tokens in (1, count) * GENERATE_WARM_UPS:
        generate(new_tokens)
    for index in range(ROUNDS):
        progress(f"{name}: round {index + 1} of {ROUNDS}")
        rounds.append((seconds(1), seconds(count)))
    prefill, whole = map(statistics.median, zip(*rounds, strict=True))
    rate = args.batch * (count - 1) / (whole - prefill) if whole > prefill else None
    return Figures(prefill_ms=1000 * prefill, decode_tokens_per_s=rate, first_call_s=first, later_call_s=whole)


def _time_forward(name: str, forward: Callable[[], Any], args: argparse.Namespace) -> Figures:
    progress(f"{name}: first calls")
    first, warm_ups = timing.seconds(forward, args.device), list[float]()
    while len(warm_ups) < FORWARD_WARM_UPS and sum(warm_ups) < WARM_UP_SECONDS:
        warm_ups.append(timing.seconds(forward, args.device))
    repeats, times = max(1, min(MOST_REPEATS, int(ROUND_SECONDS / min(warm_ups)))), []
    for index in range(ROUNDS):
        progress(f"{name}: round {index + 1} of {ROUNDS}")
        times += [timing.seconds(forward, args.device) for _ in range(repeats)]
    later = statistics.median(times)
    return Figures(forward_ms=1000 * later, first_call_s=first, later_call_s=later)


def _measure(
    name: str, call: Callable[..., Any], count: int | None, bound: limit.Limit, args: argparse.Namespace
) -> dict[str, float | None]:
    if is_cuda := args.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(args.device)
    figures = _time_generate(name, call, count, args) if count else _time_forward(name, call, args)
    if is_cuda:
        figures.peak_memory_gb = torch.cuda.max_memory_allocated(args.device) / 1e9
    if not count:
        figures.share_of_limit = bound.seconds / figures.later_call_s
    elif figures.decode_tokens_per_s:
        figures.share_of_limit = bound.seconds * figures.decode_tokens_per_s / args.batch
    return asdict(figures)


def run(args: argparse.Namespace) -> Outcome:
    checkpoint = Checkpoint(args)
    with mistakes.within_memory(args.device, "try a smaller --batch, fewer tokens, a half --dtype or --load-in-4bit"):
        example = _example(checkpoint, args)
        count = _new_tokens(checkpoint.skeleton, args.new_tokens, example.tokens or 1)
        copy_speed = timing.copy_speed(args.device)  # before the model takes the memory
        if args.random_weights:
            progress(f"building {args.model} on {args.device}")
        model = checkpoint.random_model(args.device) if args.random_weights else checkpoint.model()
        batch = inputs.placed(example.inputs, model)
        call: Callable[..., Any] = partial(greedy_tokens, model, batch)
        if not count:
            call = torch.no_grad()(partial(model, **inputs.for_forward(batch, checkpoint.skeleton)))
        with mistakes.of_stock():  # also so that stock's first call is not charged for starting the device's libraries
            call(2) if count else call()
        if count:
            bound = limit.of_a_step(model, partial(call, 2), copy_speed=copy_speed)
        else:
            matmul_speed = timing.matmul_speed(args.device, model.dtype)
            bound = limit.of_a_forward(model, call, copy_speed=copy_speed, matmul_speed=matmul_speed)
        with mistakes.of_stock():
            stock = _measure("stock", call, count, bound, args)
        patch_model(model, cuda_graphs=args.cuda_graphs)
        patched = _measure("patched", call, count, bound, args)

    report, dtype = patch_report(model), str(model.dtype).removeprefix("torch.")
    data: dict[str, Any] = {"call": "generate" if count else "forward", "input": example.description, "dtype": dtype}
    data |= {"batch": args.batch, "prompt_tokens": example.tokens, "new_tokens": count}
    data |= {name: getattr(report, name) for name in ("backend", "backend_reason", "replayed", "replay_reason")}
    verdict = f"{'' if report.replayed else 'not replayed: '}{report.replay_reason}"
    if not count:
        verdict = report.replays["forward"].verdict
        data |= {"replayed": report.replays["forward"].replayed > 0, "replay_reason": verdict}
    absent = ("forward_ms",) if count else ("prefill_ms", "decode_tokens_per_s", "later_call_s")
    rows = [
        [label, *("-" if x[name] is None else format(x[name], style) for x in (stock, patched))]
        for name, (label, style) in ROWS.items()
        if name not in absent
    ]
    work = f"{example.description} in, {count} tokens out" if count else f"a forward of {example.description}"
    lines = [
        f"{checkpoint.title} in {dtype}: batch {args.batch}, {work}",
        f"backend {report.backend} ({report.backend_reason})",
        verdict,
        f"the limit of a {'step' if count else 'forward'}: {bound}",
        table([["", "stock", "patched"], *rows]),
    ]
    return Outcome(data | {"limit": bound.as_dict(), "stock": stock, "patched": patched}, "\n".join(lines))

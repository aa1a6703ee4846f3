"""Time generate, a forward or a training step, stock against patched: from a cold start, and then warm."""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastpatch.cli import arguments, calls, capacity, inputs, limit, mistakes, timing
from fastpatch.cli.greedy import greedy_tokens
from fastpatch.cli.inputs import Example, Inputs
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import Outcome, first_line, note, progress, table
from fastpatch.compat import formats
from fastpatch.compat.formats import compressed
from fastpatch.inspection import patch_report
from fastpatch.passes.graphs import CALLS_TO_RECORD
from fastpatch.patcher import patch_model
from fastpatch_launcher import flags

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOKENS = 128  # in and out, by default
ROUNDS = 3
# After the first call. A decode step replays within that, and a forward once its eager calls have paid for a graph.
GENERATE_WARM_UPS, FORWARD_WARM_UPS, WARM_UP_SECONDS = 1, CALLS_TO_RECORD + 3, 10
ROUND_SECONDS, MOST_REPEATS = 0.1, 20  # a round of short forwards holds several
NEW_LENGTHS = {"generate": 4, "forward": 16, "training": 8}  # how many calls follow the first, each of another length
# cuDNN would plan each new length for 50 ms or more, which a user of stock can switch off.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ROWS = {
    "patch_s": ("patch_model, s", ".2f"),
    "first_call_s": ("first call, s", ".2f"),
    "new_lengths_s": ("{} calls of new lengths, s", ".2f"),
    "cold_start_s": ("all from a cold start, s", ".2f"),
    "prefill_ms": ("prefill, ms", ".2f"),
    "decode_tokens_per_s": ("decode, tokens/s", ".2f"),
    "forward_ms": ("forward, ms", ".2f"),
    "step_ms": ("training step, ms", ".2f"),
    "share_of_limit": ("share of the limit", ".1%"),
    "later_call_s": ("later calls, s", ".2f"),
    "peak_memory_gb": ("peak memory, GB", ".2f"),
}


@dataclass(kw_only=True)
class Figures:
    patch_s: float | None = None
    first_call_s: float | None = None
    new_lengths_s: float | None = None
    cold_start_s: float | None = None
    prefill_ms: float | None = None
    decode_tokens_per_s: float | None = None
    forward_ms: float | None = None
    step_ms: float | None = None
    share_of_limit: float | None = None
    later_call_s: float
    peak_memory_gb: float | None = None


class Workload(NamedTuple):
    use: str  # "generate", "forward" or "training"
    model: PreTrainedModel
    skeleton: PreTrainedModel
    batch: Inputs
    new_tokens: int | None

    def call(self, batch: Inputs) -> Callable[[], Any]:
        """One whole call, with its arguments made beforehand."""
        if self.new_tokens:
            return partial(greedy_tokens, self.model, batch, self.new_tokens)
        return (calls.training_step if self.use == "training" else calls.forward)(self.model, self.skeleton, batch)

    def shorter_batches(self, *, is_patched: bool) -> list[Inputs]:
        """The texts cut to lengths from a half of theirs upward. Pictures and sound keep their size, and get none.

        CUDA's libraries remember a size once they have seen it, so the patched calls are one token longer than stock's.
        """
        if set(self.batch) != {"input_ids", "attention_mask"}:
            return []
        longest = self.batch["input_ids"].shape[1]
        pairs = range(max(longest // 2, 1), longest - 1, 2)
        lengths = pairs[:: max(len(pairs) // NEW_LENGTHS[self.use], 1)][: NEW_LENGTHS[self.use]]
        return [
            {name: x[:, -length - is_patched :].contiguous() for name, x in self.batch.items()} for length in lengths
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_for_running(parser)
    flags.add_cuda_graphs(parser)
    parser.add_argument("--random-weights", action="store_true", help="read only the config")
    parser.add_argument("--train", action="store_true", help="time a forward and a backward pass")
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


def _new_tokens(model: PreTrainedModel, args: argparse.Namespace, prompt_tokens: int) -> int | None:
    room, asked = capacity.room_after(model, prompt_tokens), args.new_tokens
    if args.train or not model.can_generate():
        if asked:
            note("--new-tokens is not used, as nothing is generated")
        return None
    count = asked or max(min(TOKENS, room or TOKENS), 2)
    if room and count > room:
        raise ValueError(f"--new-tokens: expected at most the {room} positions that are left, got {count}")
    return count


def _time_generate(name: str, generate: Callable[[int], Any], count: int, args: argparse.Namespace) -> Figures:
    def seconds(new_tokens: int) -> float:
        return timing.seconds(partial(generate, new_tokens), args.device)

    rounds = []
    for new_tokens in (1, count) * GENERATE_WARM_UPS:
        generate(new_tokens)
    for index in range(ROUNDS):
        progress(f"{name}: round {index + 1} of {ROUNDS}")
        rounds.append((seconds(1), seconds(count)))
    prefill, whole = map(statistics.median, zip(*rounds, strict=True))
    rate = args.batch * (count - 1) / (whole - prefill) if whole > prefill else None
    return Figures(prefill_ms=1000 * prefill, decode_tokens_per_s=rate, later_call_s=whole)


def _time_pass(name: str, call: Callable[[], Any], args: argparse.Namespace) -> Figures:
    warm_ups: list[float] = []
    while len(warm_ups) < FORWARD_WARM_UPS and sum(warm_ups) < WARM_UP_SECONDS:
        warm_ups.append(timing.seconds(call, args.device))
    repeats, times = max(1, min(MOST_REPEATS, int(ROUND_SECONDS / min(warm_ups)))), []
    for index in range(ROUNDS):
        progress(f"{name}: round {index + 1} of {ROUNDS}")
        times += [timing.seconds(call, args.device) for _ in range(repeats)]
    later = statistics.median(times)
    return Figures(**{"step_ms" if args.train else "forward_ms": 1000 * later}, later_call_s=later)


def _measure(work: Workload, bound: limit.Limit, args: argparse.Namespace, *, is_patched: bool) -> dict[str, Any]:
    name, count = "patched" if is_patched else "stock", work.new_tokens
    if is_cuda := args.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(args.device)
    progress(f"{name}: first calls")
    patch = None
    if is_patched:
        patch = timing.seconds(lambda: patch_model(work.model, cuda_graphs=args.cuda_graphs), args.device)
    first = timing.seconds(work.call(work.batch), args.device)
    with contextlib.nullcontext() if is_patched else sdpa_kernel(_WITHOUT_CUDNN):
        varied = [timing.seconds(work.call(x), args.device) for x in work.shorter_batches(is_patched=is_patched)]
    if count:
        figures = _time_generate(name, partial(greedy_tokens, work.model, work.batch), count, args)
    else:
        figures = _time_pass(name, work.call(work.batch), args)
    figures.patch_s, figures.first_call_s, figures.new_lengths_s = patch, first, sum(varied) if varied else None
    figures.cold_start_s = (patch or 0) + first + sum(varied)
    if is_cuda:
        figures.peak_memory_gb = torch.cuda.max_memory_allocated(args.device) / 1e9
    if not count:
        figures.share_of_limit = bound.seconds / figures.later_call_s
    elif figures.decode_tokens_per_s:
        figures.share_of_limit = bound.seconds * figures.decode_tokens_per_s / args.batch
    return asdict(figures)


def _limit_of(work: Workload, copy_speed: float, device: torch.device) -> limit.Limit:
    work = work._replace(model=formats.self_contained(work.model, keeps_kernels=False))  # whose operators show all
    call = (work._replace(new_tokens=2) if work.new_tokens else work).call(work.batch)
    with mistakes.of_stock():  # also so that stock's first call is not charged for starting the device's libraries
        call()
    if work.new_tokens:
        return limit.of_a_step(work.model, call, copy_speed=copy_speed)
    matmul_speed = timing.matmul_speed(device, work.model.dtype)
    return limit.of_a_forward(work.model, call, copy_speed=copy_speed, matmul_speed=matmul_speed)


def _measure_stock(work: Workload, bound: limit.Limit, args: argparse.Namespace) -> dict[str, Any] | None:
    """None if its quantised layers need a kernel that cannot be had, as they may without a network."""
    with mistakes.of_stock():
        try:
            return _measure(work, bound, args, is_patched=False)
        except (ImportError, OSError) as error:
            if formats.has_own_kernels(work.model):
                raise
            note(f"stock is not timed, as it cannot run its quantised layers here: {first_line(error)}")
            return None


def run(args: argparse.Namespace) -> Outcome:
    checkpoint = Checkpoint(args, is_trained=args.train)
    with mistakes.within_memory(args.device, "try a smaller --batch, fewer tokens, a half --dtype or --load-in-4bit"):
        example = _example(checkpoint, args)
        count = _new_tokens(checkpoint.skeleton, args, example.tokens or 1)
        copy_speed = timing.copy_speed(args.device)  # before the model takes the memory
        if args.random_weights:
            progress(f"building {args.model} on {args.device}")
            if checkpoint.quantization:
                note(f"the weights are quantised by {checkpoint.quantization}, but random ones are plain")
        model = checkpoint.random_model(args.device) if args.random_weights else checkpoint.model()
        use = "training" if args.train else "generate" if count else "forward"
        work = Workload(use, model.train(args.train), checkpoint.skeleton, inputs.placed(example.inputs, model), count)
        bound, was_packed = _limit_of(work, copy_speed, args.device), any(map(compressed.is_packed, model.modules()))
        stock = _measure_stock(work, bound, args)
        if was_packed:  # and stock has unpacked it for good
            work = work._replace(model=(model := None))
            gc.collect()
            work = work._replace(model=(model := checkpoint.model().train(args.train)))
        patched = _measure(work, bound, args, is_patched=True)

    report, dtype = patch_report(model), str(model.dtype).removeprefix("torch.")
    new_lengths = len(work.shorter_batches(is_patched=True))
    data: dict[str, Any] = {"call": use, "input": example.description, "dtype": dtype, "batch": args.batch}
    data |= {"prompt_tokens": example.tokens, "new_tokens": count, "new_lengths": new_lengths}
    data |= {name: getattr(report, name) for name in ("backend", "backend_reason", "replayed", "replay_reason")}
    verdict = f"{'' if report.replayed else 'not replayed: '}{report.replay_reason}"
    if not count:
        verdict = report.replays[use].verdict
        data |= {"replayed": report.replays[use].replayed > 0, "replay_reason": verdict}
    columns = stock or dict.fromkeys(patched), patched
    rows = [
        [label.format(new_lengths), *("-" if x[name] is None else format(x[name], style) for x in columns)]
        for name, (label, style) in ROWS.items()
        if any(x[name] is not None for x in columns) and (count or name != "later_call_s")
    ]
    unit = {"generate": "step", "forward": "forward", "training": "training step"}[use]
    task = f"{example.description} in, {count} tokens out" if count else f"a {unit} of {example.description}"
    lines = [
        f"{checkpoint.title} in {dtype}: batch {args.batch}, {task}",
        f"backend {report.backend} ({report.backend_reason})",
        verdict,
        f"the limit of a {unit}: {bound}",
        table([["", "stock", "patched"], *rows]),
    ]
    return Outcome(data | {"limit": bound.as_dict(), "stock": stock, "patched": patched}, "\n".join(lines))

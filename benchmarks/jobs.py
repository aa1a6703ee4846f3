"""Whole jobs from a cold start, stock against patched. Each side has a new process, and does the same work."""

import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

import fastpatch
import inference_jobs
import training_jobs
from inference_jobs import Job
from tables import report
from timing import Row, in_processes, main, noise
from traffic import Traffic

Build = Callable[[Traffic], Job]
INFERENCE: dict[str, Build] = {
    "A streamed chat of 8 turns, llama-1b": inference_jobs.chat,
    "One answer of 50 tokens, llama-1b": inference_jobs.one_answer,
    "8 questions on 2k to 6k tokens, llama-8b": inference_jobs.long_documents,
    "8 batches of 6 to 64 prompts, llama-1b": inference_jobs.batches,
    "32 requests from 16 threads, llama-1b": inference_jobs.threads,
    "6 constrained answers, qwen2.5-0.5b": inference_jobs.constrained,
    "6 batches of speech with 5 beams, whisper-small": inference_jobs.speech,
    "Scoring 1920 texts, llama-1b": inference_jobs.scoring,
    "Embedding 8000 texts, bert-base": inference_jobs.corpus,
    "Embedding 600 single queries, minilm": inference_jobs.queries,
    "Reranking for 150 queries, minilm": inference_jobs.reranking,
}
TRAINING: dict[str, Build] = {
    "Trainer, 120 steps, bert-base": training_jobs.classifier,
    "TRL's SFT with LoRA, 8 steps, llama-1b": training_jobs.supervised,
    "TRL's DPO with LoRA, 20 steps, llama-1b": training_jobs.preferences,
    "TRL's GRPO with LoRA, 4 steps, qwen2.5-0.5b": training_jobs.rollouts,
}
_JOBS_AT_ONCE = 4  # whose two sides fit on an 80 GB card together


def side(build: Build, is_patched: bool) -> Callable[[], Row]:
    """Stock runs at its best, without cuDNN's attention, which would plan each new shape for 50 ms or more."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    job, x = build(Traffic(0)), noise(1, 2, 8, 64)
    torch.backends.cuda.enable_cudnn_sdp(is_patched)
    torch.nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT  # Both sides would load CUDA's libraries.

    def measure() -> Row:
        times = [time.perf_counter()]

        def lap() -> None:
            torch.cuda.current_stream().synchronize()
            times.append(time.perf_counter())

        if is_patched:
            fastpatch.patch_model(job.model, strict=True)
        job.run(lap)
        return {"whole": times[-1] - times[0], "second half": times[-1] - times[len(times) // 2]}

    return measure


def row_of(stock: Row, ours: Row) -> Row:
    """A job of one call has no second half."""
    warm = {"once warm": stock["second half"] / ours["second half"]} if ours["second half"] else {}
    return {"stock, s": stock["whole"], "fastpatch, s": ours["whole"], "gain": stock["whole"] / ours["whole"], **warm}


def compare(title: str, jobs: dict[str, Build]) -> None:
    names, sides = list(jobs), {}
    for start in range(0, len(names), _JOBS_AT_ONCE):
        group = names[start : start + _JOBS_AT_ONCE]
        sides |= in_processes({(x, y): partial(side, jobs[x], y) for x in group for y in (False, True)})
    report(title, {name: row_of(sides[name, False], sides[name, True]) for name in names})


def inference() -> None:
    compare("A whole job", INFERENCE)


def fine_tuning() -> None:
    compare("A whole fine-tuning job", TRAINING)


if __name__ == "__main__":
    main(__doc__, [inference, fine_tuning])

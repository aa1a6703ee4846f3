"""Runs a plain call of generate_batch as the worker runs concurrent calls, but alone and in the caller's thread."""

import time
from typing import Any

from fastpatch.compat import continuous_batching
from fastpatch.compat.continuous_batching import Batch
from fastpatch.compat.generation import Model
from fastpatch.generation.graphs import DecodeGraphs
from fastpatch.generation.paged.company import Company
from fastpatch.generation.paged.forms import form_of
from fastpatch.generation.paged.picking import Text, processing_for
from fastpatch.generation.paged.requests import Request
from fastpatch.generation.paged.runner import StepRunner
from fastpatch.generation.paged.worker import MOST_REQUESTS, Worker
from fastpatch.graphs.outcome import Outcome


def generate_batch(model: Model, graphs: DecodeGraphs, batch: Batch, outcome: Outcome) -> dict[str, Any] | None:
    """None if transformers must run the call."""
    start, processing = time.perf_counter(), processing_for(batch.processors, draws=batch.draws)
    if not processing or processing.bans or processing.picker.penalty is not None:  # Stock has its own rules for those.
        return None
    form = form_of(model.eval(), *continuous_batching.arguments_of_generate(model))  # Stock's leaves it in eval too.
    if form is None or max(map(len, batch.prompts)) + batch.new_tokens > form.limit:
        return None
    requests = [Request(Text("q", x), processing, batch.ends, batch.new_tokens) for x in batch.prompts]
    runner = StepRunner(model, graphs, form)
    worker = Worker(model, form, runner, Company(model.device), int(min(batch.most_requests, MOST_REQUESTS)))
    worker.waiting += requests
    try:
        while worker.running or worker.waiting:
            worker.run_round([])
    finally:
        runner.close()
    if not all(request.is_done and request.text[-1] >= 0 for request in requests):
        return None
    outcome.steps += max(request.steps for request in requests)
    answers = [request.text[len(prompt) :].tolist() for request, prompt in zip(requests, batch.prompts, strict=True)]
    return continuous_batching.outputs(batch.prompts, answers, start, time.perf_counter())

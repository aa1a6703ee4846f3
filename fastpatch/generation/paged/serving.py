"""Runs a plain call that has company as a request of the scheduler's."""

from dataclasses import replace

import torch

from fastpatch.compat.generation import Inputs
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.sampling import NO_DISTRIBUTION
from fastpatch.generation.loops.transfer import upload
from fastpatch.generation.paged.forms import has_only_text
from fastpatch.generation.paged.prompts import Prompts
from fastpatch.generation.paged.requests import request_for
from fastpatch.generation.paged.scheduler import Scheduler
from fastpatch.graphs.outcome import Outcome


def serve(
    scheduler: Scheduler, call: Call, model_kwargs: Inputs, outcome: Outcome, names: list[str] | None
) -> tuple[Call, bool]:
    """Gives the call with the text that it has reached, and whether that is its end.

    The streamer runs here, in the caller's thread, behind the steps. An exception there cancels only this request.
    """
    text = call.input_ids
    if len(text) > 1 or not has_only_text(scheduler.form, model_kwargs) or not (request := request_for(call)):
        return call, False
    request.adapter = names[0] if names else None
    prompts = Prompts.read(text, model_kwargs, [request.adapter])
    is_whole = prompts.is_padded_on_the_left and prompts.lengths == [text.shape[1]]  # Processors count padding too.
    if not (is_whole and prompts.counts_from_zero and text.shape[1] < scheduler.form.limit):
        return call, False
    request.text.extend(prompts.tokens[0].tolist())
    tokens: list[int] = []
    try:
        scheduler.submit(request)
        for burst in request.bursts():
            tokens += (drawn := [token for token in burst if token >= 0])
            if call.streamer is not None:
                for token in torch.tensor(drawn, dtype=torch.long, device="cpu").unsqueeze(1):
                    call.streamer.put(token)
            if len(drawn) < len(burst):
                raise RuntimeError(NO_DISTRIBUTION)
    finally:
        request.is_cancelled = True
        outcome.steps += request.steps
    if request.is_done and call.streamer is not None:
        call.streamer.end()
    text = torch.cat([text, upload([tokens], torch.long, text.device)], 1) if tokens else text
    return replace(call, input_ids=text), request.is_done

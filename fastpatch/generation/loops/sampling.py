"""Greedy decoding and sampling. The host reads each token while the GPU runs the model's next step."""

import torch
from torch import Tensor

from fastpatch.generation.loops.call import Call, Decoder, Result
from fastpatch.generation.loops.scoring import Scorer
from fastpatch.generation.loops.stopping import Stopping
from fastpatch.generation.loops.transfer import Download
from fastpatch.graphs.recording import random_draws
from fastpatch.ops.sampling import sample as sampler
from fastpatch.ops.sampling.best_token import best_tokens

NO_DISTRIBUTION = "generate cannot sample a token: the model's logits hold NaN or inf"


def sample(decoder: Decoder, call: Call) -> Result:
    """Only the model ever runs ahead. So callbacks and random numbers come in stock's order, and none is undone."""
    text, draws = call.input_ids, call.config.do_sample
    scorer, stopping, download = Scorer(call), Stopping(call), Download(text.device)
    logits = decoder.prefill(text)
    while True:
        scores = scorer.process(text, scorer.receive(logits))
        tokens = _draw(scorer, text, scores) if draws else best_tokens(scorer.finish(text, scores))
        download.start(tokens)
        # The model may be fed a failed draw before the host has seen it.
        text = torch.cat([text, stopping.pad(tokens.clamp(min=0) if draws else tokens)], 1)

        may_go_on = stopping.allows_running_ahead(text.shape[1])
        if may_go_on and text.shape[1] == call.input_ids.shape[1] + 1:
            decoder.prepare_step(text)
        ahead = decoder.step_ahead(text) if may_go_on else None

        column = [token for (token,) in download.wait()]
        if min(column) < 0:
            raise RuntimeError(NO_DISTRIBUTION)
        column = stopping.pad_on_host(column)
        has_a_row_stopped = stopping.update(text, column, scorer.scores)
        if call.streamer is not None:
            call.streamer.put(torch.tensor(column, device="cpu"))
        if stopping.is_done:
            break
        if has_a_row_stopped and stopping.hides_stopped_rows and not scorer.shows_logits:
            decoder.retire(stopping.has_stopped)
        if ahead is not None and not decoder.is_step_outdated():
            decoder.keep()
            logits = ahead
            continue
        if ahead is not None:
            decoder.discard()
        logits = decoder.step(text)

    if ahead is not None:
        decoder.discard()
    if call.streamer is not None:
        call.streamer.end()
    return Result(text, scores=scorer.scores, logits=scorer.logits)


def noise_for(scores: Tensor) -> Tensor:
    """The exponential numbers that torch.multinomial would draw for these scores in fp32."""
    noise = scores.new_empty(scores.shape, dtype=torch.promote_types(scores.dtype, torch.float32))
    with random_draws:
        return noise.exponential_()


def race(scores: Tensor) -> Tensor:
    """Probabilities over exponential noise. The largest are torch.multinomial's draws, from the same random numbers.

    torch.multinomial itself answers NaN with a device-side assert, which no process survives.
    """
    probabilities = scores.softmax(-1)
    return probabilities / noise_for(probabilities)


def _draw(scorer: Scorer, text: Tensor, scores: Tensor) -> Tensor:
    """[rows, 1] tokens, with -1 for a row that has no distribution."""
    filters = scorer.filters
    if (
        scorer.scores is None
        and scorer.is_ordinary(scores)
        and sampler.beats_sorting(scores, filters.top_k, filters.top_p)
    ):
        noise = noise_for(scores)
        return sampler.sample(scores, noise, *filters)
    scores = scorer.finish(text, scores)
    best, tokens = race(scores.float() if scorer.is_ordinary(scores) else scores).max(-1, keepdim=True)
    return tokens.masked_fill_(best.isnan(), -1)

"""Beam search and beam sampling. The GPU picks the beams that go on, while the host collects those that finish."""

import math

import torch
from torch import Tensor

from fastpatch.compat import processors as compat
from fastpatch.generation.loops.call import Call, Decoder, Result
from fastpatch.generation.loops.hypotheses import Candidates, Hypotheses
from fastpatch.generation.loops.sampling import NO_DISTRIBUTION, race
from fastpatch.generation.loops.scoring import Scorer
from fastpatch.generation.loops.transfer import Download, upload
from fastpatch.ops.sampling.beams import UNREACHABLE, advance_beams
from fastpatch.ops.sampling.candidates import top_candidates


def beam_search(decoder: Decoder, call: Call) -> Result:
    """`call.input_ids` holds each prompt once for each of its beams."""
    text, config, device = call.input_ids, call.config, call.input_ids.device
    if getattr(config, "low_memory", False):
        raise ValueError("beam search does not support low_memory=True")
    width, criteria = config.num_beams, compat.describe_criteria(call.criteria)
    # Enough candidates that a full set goes on, even if every beam's best tokens are the end tokens.
    count = width * max(2, 1 + len(compat.special_tokens(config, "eos")))
    # Other criteria must judge the candidates before the next beams can be picked.
    stops_on_device = criteria.are_all_known and not criteria.strings
    ends = upload(criteria.ends, torch.long, device) if stops_on_device and criteria.ends else None
    # The beams of a prompt start out the same, so only the first counts.
    beam_scores = upload([[0.0] + [UNREACHABLE] * (width - 1)] * (len(text) // width), torch.float32, device)
    scorer, hypotheses, download = Scorer(call, copies_kept=True), Hypotheses(text, config), Download(device)

    logits = decoder.prefill(text)
    while True:
        scores = scorer.receive(logits).float().log_softmax(-1)
        scores = scorer.finish(text, scorer.process(text, scores)).float()
        totals, indices = (_draw_candidates if config.do_sample else top_candidates)(scores, beam_scores, count)
        vocabulary, text = scores.shape[1], text.long()
        stops = None if stops_on_device else _judge(call, scorer, text, indices, vocabulary)
        # Drawn candidates often tie, as impossible ones. The reference breaks ties as transformers does.
        advance = advance_beams.reference if config.do_sample else advance_beams  # type: ignore[attr-defined]
        text, beam_scores, parents, summary = advance(totals, indices, text, ends, stops, vocabulary)
        download.start(summary)
        is_last = stops_on_device and compat.is_too_long(criteria, text.shape[1])
        decoder.reorder(_parents_of_ties(totals, indices, width, vocabulary) if is_last else parents)

        ahead = decoder.step_ahead(text) if stops_on_device and not is_last else None

        step = [Candidates(*part) for part in download.wait()]
        if config.do_sample and any(math.isnan(candidates.scores[0]) for candidates in step):
            raise RuntimeError(NO_DISTRIBUTION)
        hypotheses.add(step, is_last or (stops_on_device and _is_out_of_time(criteria)))
        if hypotheses.is_done:
            break
        if stops_on_device:
            compat.warn_of_length(criteria, text)
        if ahead is None:
            logits = decoder.step(text)
        else:
            decoder.keep()
            logits = ahead

    if ahead is not None:
        decoder.discard()
    winners = hypotheses.winners()
    return Result(
        winners.sequences,
        scores=scorer.scores,
        logits=scorer.logits,
        sequences_scores=None if scorer.scores is None else winners.scores,
        beam_indices=winners.beam_indices,
    )


def _draw_candidates(scores: Tensor, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `top_candidates`, but drawn without replacement. A prompt that has no distribution scores NaN."""
    totals = (scores + beam_scores.view(-1, 1)).reshape(len(beam_scores), -1)
    leads, indices = race(totals).topk(count)
    totals = totals.gather(1, indices).masked_fill_(leads.isnan(), math.nan)
    if not compat.sorts_drawn_beams():
        return totals, indices
    totals, order = totals.sort(descending=True)
    return totals, indices.gather(1, order)


def _parents_of_ties(totals: Tensor, indices: Tensor, width: int, vocabulary: int) -> Tensor:
    """At the longest text every candidate stops, so all tie. A returned cache has the rows that torch.topk picks."""
    first_rows = torch.arange(0, len(totals) * width, width, device=totals.device)
    return (first_rows[:, None] + indices.gather(1, (totals + UNREACHABLE).topk(width).indices) // vocabulary).flatten()


def _judge(call: Call, scorer: Scorer, text: Tensor, indices: Tensor, vocabulary: int) -> Tensor:
    """Shows the criteria each candidate's whole text, and returns which ones stop."""
    first_rows = torch.arange(0, len(text), len(text) // len(indices), device=text.device)
    parents = first_rows[:, None] + indices // vocabulary
    texts = torch.cat([text[parents.flatten()], (indices % vocabulary).view(-1, 1)], 1)
    return call.criteria(texts, scorer.scores).long().view_as(indices)


def _is_out_of_time(criteria: compat.Criteria) -> bool:
    return any(timer(torch.zeros(1, 1, dtype=torch.long, device="cpu"), None) for timer in criteria.timers)

"""Prompt lookup and assistant models: one step of several tokens checks a draft, and the rejected ones roll back."""

from typing import Protocol

import torch
from torch import Tensor

from fastpatch.compat import drafting
from fastpatch.compat.drafting import Drafter
from fastpatch.generation.loops.call import Call, Decoder, Result
from fastpatch.generation.loops.sampling import NO_DISTRIBUTION, noise_for, race
from fastpatch.generation.loops.stopping import Stopping
from fastpatch.generation.loops.transfer import Download, upload
from fastpatch.graphs.recording import random_draws


class DraftDecoder(Decoder, Protocol):
    def check_draft(self, text: Tensor, drafted: int) -> Tensor: ...

    def roll_back(self, rejected: int) -> None: ...


def check_drafts(decoder: DraftDecoder, call: Call, drafter: Drafter, ends: frozenset[int]) -> Result:
    """For one text. While no draft turns up, the model's next plain step runs ahead of the search for one."""
    config, text = call.config, call.input_ids
    host_text = text.cpu() if drafting.moved_to_host(drafter) else None
    stopping, download = Stopping(call), Download(text.device)
    kept_scores: list[Tensor] = []
    kept_logits: list[Tensor] = []
    ahead = None
    while True:
        proposed, draft_scores = drafter.get_candidates(text if host_text is None else host_text)
        draft = proposed[0, text.shape[1] :].tolist()
        candidate = torch.cat([text, upload([draft], text.dtype, text.device)], 1) if draft else text
        if ahead is not None and (draft or decoder.is_step_outdated()):
            decoder.discard()
            ahead = None
        decoder.keep()
        logits = decoder.check_draft(candidate, len(draft)) if ahead is None else ahead

        scores = logits.to(text.device, torch.float32, copy=True)
        raw = scores.clone() if config.output_logits else None
        for index in range(len(scores)) if call.processors else ():
            scores[index] = call.processors(candidate[:, : text.shape[1] + index], scores[index, None])
        ahead = None
        if config.do_sample and draft_scores is not None:
            tokens = _accept_by_chance(draft, draft_scores[0].to(text.device), scores)
        elif draft:
            tokens = _accept_matches(draft, _choose(scores, config.do_sample).tolist())
        else:
            download.start(chosen := _choose(scores, config.do_sample))
            if host_text is not None and stopping.allows_running_ahead(text.shape[1] + 1):
                ahead = decoder.step_ahead(torch.cat([text, chosen.clamp(min=0)[None]], 1))
            tokens = download.wait()
        if min(tokens) < 0:
            raise RuntimeError(NO_DISTRIBUTION)

        last = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
        tokens = tokens[: min(last + 1, config.max_length - text.shape[1])]
        accepted = torch.tensor([tokens], dtype=text.dtype, device="cpu")
        text = torch.cat([text, upload(accepted, text.dtype, text.device)], 1)
        host_text = None if host_text is None else torch.cat([host_text, accepted], 1)
        if call.streamer is not None:
            call.streamer.put(accepted)
        if ahead is None:
            decoder.roll_back(len(draft) + 1 - len(tokens))
        drafter.update_candidate_strategy(text, scores[None], len(tokens) - 1)
        kept_scores += scores[: len(tokens)].split(1) if config.output_scores else ()
        kept_logits += () if raw is None else raw[: len(tokens)].split(1)
        returned_scores = tuple(kept_scores) if config.output_scores and config.return_dict_in_generate else None
        stopping.skip(tokens[:-1])
        stopping.update(text, tokens[-1:], returned_scores)
        if stopping.is_done:
            break

    if ahead is not None:
        decoder.discard()
    if call.streamer is not None:
        call.streamer.end()
    drafting.finish(drafter)
    return Result(text, scores=returned_scores, logits=tuple(kept_logits) or None)


def _choose(scores: Tensor, draws: bool) -> Tensor:
    """A token for each row, or -1 where there is no distribution to draw from."""
    if not draws:
        return scores.argmax(-1)
    best, tokens = race(scores).max(-1)
    return tokens.masked_fill_(best.isnan(), -1)


def _accept_matches(draft: list[int], chosen: list[int]) -> list[int]:
    """The model's own choices, up to the first that is not the draft's."""
    matches = next((index for index, token in enumerate(draft) if token != chosen[index]), len(draft))
    return chosen[: matches + 1]


def _accept_by_chance(draft: list[int], draft_scores: Tensor, scores: Tensor) -> list[int]:
    """Speculative sampling (Leviathan et al., 2023): the tokens are distributed as the model's own would be."""
    theirs, ours, drafted = draft_scores.softmax(-1), scores.softmax(-1), (range(len(draft)), draft)
    odds = ours[drafted] / theirs[drafted]
    with random_draws:
        chances = torch.rand_like(odds)
    count = [*(chances <= odds).tolist(), False].index(False)
    rest = ours[count] if count == len(draft) else (ours[count] - theirs[count]).clamp(min=0)
    best, token = (rest / noise_for(rest)).max(-1)
    return [*draft[:count], -1 if best.isnan() else int(token)]

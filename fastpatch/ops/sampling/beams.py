"""Makes the next beams out of each prompt's candidates, which come as `top_candidates` gives them.

A candidate stops if its token is among `ends`, or its entry in `stops` is not zero. That adds `UNREACHABLE` to its
score, and the best then go on. `text` is [prompts * beams, length]. Returns:

- the beams' new text, a token longer;
- their [prompts, beams] scores;
- the row of `text` that each one continues;
- a [prompts, 5, count] summary in fp32, so that one copy tells the host all. It holds each candidate's score, beam,
  token and whether it stops, and then the places of those that go on, padded with zeros.
"""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.layout import contiguous, with_dense_rows
from fastpatch.ops.core.library import kernels

UNREACHABLE = -1e9

_Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def _reference(
    scores: Tensor, indices: Tensor, text: Tensor, ends: Tensor | None, stops: Tensor | None, vocabulary: int
) -> _Outputs:
    width, beams, tokens = len(text) // len(scores), indices // vocabulary, indices % vocabulary
    stopping = torch.zeros_like(indices, dtype=torch.bool) if stops is None else stops != 0
    if ends is not None:
        stopping = stopping | (tokens[..., None] == ends).any(-1)
    ranked = scores + stopping * UNREACHABLE
    beam_scores, kept = ranked.topk(width)
    parents = (beams.gather(1, kept) + torch.arange(0, len(text), width, device=text.device)[:, None]).flatten()
    text = torch.cat([text[parents], tokens.gather(1, kept).view(-1, 1)], 1)
    places = torch.nn.functional.pad(kept, (0, scores.shape[1] - width))
    return text, beam_scores, parents, torch.stack([x.float() for x in (scores, beams, tokens, stopping, places)], 1)


def _allocate(scores: Tensor, indices: Tensor, text: Tensor, *_: object) -> _Outputs:
    (prompts, count), (rows, length) = scores.shape, text.shape
    beam_scores, summary = scores.new_empty(prompts, rows // prompts), scores.new_empty(prompts, 5, count)
    return text.new_empty(rows, length + 1), beam_scores, text.new_empty(rows), summary


def _launch(
    scores: Tensor, indices: Tensor, text: Tensor, ends: Tensor | None, stops: Tensor | None, vocabulary: int
) -> _Outputs:
    outputs = _allocate(scores, indices, text)
    inputs = scores.contiguous(), indices.contiguous(), with_dense_rows(text), contiguous(ends), contiguous(stops)
    kernels.advance_beams(*inputs, *outputs, vocabulary)
    return outputs


advance_beams = define_op(
    "advance_beams",
    "(Tensor scores, Tensor indices, Tensor text, Tensor? ends, Tensor? stops, int vocabulary)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes={torch.float32, torch.int64},
)

"""The best `count` ways to extend the beams of each prompt by a token, best first.

`scores` is [prompts * beams, vocabulary] and `beam_scores` is [prompts, beams], both in fp32; a candidate scores their
sum. Returns [prompts, count] scores, and indices that are beam * vocabulary + token. As for torch.topk, NaN is the
largest score, and the order of equal ones is open.
"""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.library import kernels

_SLICE = 4096  # the tokens that one thread block searches
_MOST_CANDIDATES = 32  # the kernel's time grows with the square of the count, and torch.topk's does not


def _reference(scores: Tensor, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best = (scores + beam_scores.reshape(-1, 1)).reshape(len(beam_scores), -1).topk(count)
    return best.values, best.indices


def _allocate(scores: Tensor, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    shape = beam_scores.shape[0], count
    return scores.new_empty(shape), scores.new_empty(shape, dtype=torch.long)


def _launch(scores: Tensor, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, vocabulary = scores.shape
    if count > min(_MOST_CANDIDATES, vocabulary):
        return _reference(scores, beam_scores, count)
    values, indices = _allocate(scores, beam_scores, count)
    shortlists = indices.new_empty(rows, -(-vocabulary // _SLICE), count)
    kernels.top_candidates(scores.contiguous(), beam_scores.contiguous(), shortlists, values, indices)
    return values, indices


top_candidates = define_op(
    "top_candidates",
    "(Tensor scores, Tensor beam_scores, int count) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes={torch.float32},
)

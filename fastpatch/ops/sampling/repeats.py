"""Lowers the scores of the tokens that would repeat an n-gram. The result is in fp32.

`ngrams` is [groups, count, n], and a group serves an equal share of consecutive rows. A row ignores those before its
entry in `starts`. A token repeats an n-gram if it is its last, and the row's `text` ends with the others; so with
n = 1 every listed token does. Its score is divided by `penalty`, or multiplied if negative. Without a penalty it
becomes -inf. The text has at least n - 1 tokens, and ids outside the vocabulary are ignored.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import contiguous, with_dense_rows
from fastpatch.ops.core.library import kernels


def _reference(scores: Tensor, text: Tensor, ngrams: Tensor, starts: Tensor | None, penalty: float | None) -> Tensor:
    (rows, vocabulary), (groups, count, size) = scores.shape, ngrams.shape
    ngrams = ngrams if groups == rows else ngrams.repeat_interleave(rows // groups, 0)
    tokens, ending = ngrams[..., -1], text[:, None, text.shape[1] - size + 1 :]
    repeats = (ngrams[..., :-1] == ending).all(-1) & (tokens >= 0) & (tokens < vocabulary)
    if starts is not None:
        repeats &= torch.arange(count, device=starts.device) >= starts[:, None]
    out = torch.nn.functional.pad(scores.float(), (0, 1))  # the spare column takes the tokens that do not repeat
    tokens = tokens.where(repeats, vocabulary)
    if penalty is None:
        out.scatter_(1, tokens, -math.inf)
    else:
        found = out.gather(1, tokens)
        out.scatter_(1, tokens, torch.where(found < 0, found * penalty, found / penalty))
    return out[:, :-1].contiguous()


def _allocate(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.float32)


def _launch(scores: Tensor, text: Tensor, ngrams: Tensor, starts: Tensor | None, penalty: float | None) -> Tensor:
    out, bans = _allocate(scores), penalty is None
    scores, text = with_dense_rows(scores), with_dense_rows(text)
    kernels.penalize_repeats(scores, text, ngrams, contiguous(starts), out, bans, penalty or 1.0)
    return out


penalize_repeats = define_op(
    "penalize_repeats",
    "(Tensor scores, Tensor text, Tensor ngrams, Tensor? starts, float? penalty) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
)

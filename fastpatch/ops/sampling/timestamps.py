"""Whisper's rules for timestamps, on [rows, vocabulary] scores. The result is in fp32, with -inf for what they forbid.

Tokens from `first_timestamp` on are timestamps, and the one before them, which turns them off, is never allowed. Tokens
below `end_token` are words. `text` holds the transcript from `start` on.

- The transcript opens with a timestamp, which is at most `last_opening`.
- Any other timestamp closes a segment, and no word follows it. The next one may repeat it, and opens a segment.
- No timestamp follows one that opens a segment, and time otherwise moves forward.
- With `weighs`, a timestamp must come if all of them together are likelier than any other token.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels


def _reference(
    scores: Tensor, text: Tensor, start: int, first_timestamp: int, end_token: int, last_opening: int, weighs: bool
) -> Tensor:
    tokens, transcript = torch.arange(scores.shape[1], device=scores.device), text[:, start:]
    is_timestamp, forbidden = tokens >= first_timestamp, tokens == first_timestamp - 1
    if text.shape[1] == start:
        forbidden = forbidden | ~is_timestamp | (tokens > last_opening)
    elif text.shape[1] > start:
        marks = transcript >= first_timestamp
        opened = marks[:, -2:].all(1, keepdim=True)
        closed = marks[:, -1:] & ~opened
        places = marks * torch.arange(1, marks.shape[1] + 1, device=marks.device)
        latest = transcript.gather(1, places.argmax(1, keepdim=True))  # without any, a token below them all
        is_past = torch.where(closed, tokens < latest, tokens <= latest)
        forbidden = forbidden | (is_timestamp & (opened | is_past)) | (closed & (tokens < end_token))
    scores = scores.float().masked_fill(forbidden, -math.inf)
    if not weighs:
        return scores
    others, timestamps = scores.log_softmax(-1).tensor_split([first_timestamp], 1)
    is_due = timestamps.logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
    return scores.masked_fill(is_due & ~is_timestamp, -math.inf)


def _allocate(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.float32)


def _launch(scores: Tensor, text: Tensor, *settings: int) -> Tensor:
    out = _allocate(scores)
    kernels.constrain_timestamps(with_dense_rows(scores), with_dense_rows(text), out, *settings)
    return out


constrain_timestamps = define_op(
    "constrain_timestamps",
    "(Tensor scores, Tensor text, int start, int first_timestamp, int end_token, int last_opening, bool weighs)"
    " -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
)

"""Picks the next tokens of many requests at once. It knows the few logits processors that most calls have."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastpatch.compat.processors import Description, Suppression, TextRepeats
from fastpatch.generation.loops.sampling import noise_for
from fastpatch.generation.loops.scoring import Filters, split_filters
from fastpatch.generation.loops.transfer import upload
from fastpatch.ops.sampling.best_token import best_tokens
from fastpatch.ops.sampling.repeats import penalize_repeats
from fastpatch.ops.sampling.sample import sample

Text = array.array  # of int64 tokens


def left_padded(texts: Sequence[Text]) -> Tensor:
    """A matrix on the host. Each row is padded with its own first token."""
    longest, padded = max(map(len, texts)), Text("q")
    for text in texts:
        padded += text[:1] * (longest - len(text)) + text
    return torch.frombuffer(padded, dtype=torch.long).view(len(texts), -1)


class Picker(NamedTuple):
    """Requests with equal ones share their launches."""

    filters: Filters | None  # None for greedy decoding
    penalty: float | None = None  # on the tokens of the text so far
    banned: tuple[int, ...] = ()

    def pick(self, scores: Tensor, texts: Sequence[Text]) -> Tensor:
        """[rows, 1] tokens, with -1 for a row that has no distribution."""
        if self.penalty is not None:
            seen = upload(left_padded(texts), torch.long, scores.device)
            scores = penalize_repeats(scores, seen, seen[..., None], None, self.penalty)
        if banned := [token for token in self.banned if 0 <= token < scores.shape[1]]:
            scores = scores.index_fill(1, upload(banned, torch.long, scores.device), -torch.inf)
        return sample(scores, noise_for(scores), *self.filters) if self.filters else best_tokens(scores)


class Processing(NamedTuple):
    """What a call's processors do."""

    picker: Picker
    bans: tuple[Suppression, ...] = ()

    def at(self, length: int) -> Picker:
        """For a text of this length."""
        if not self.bans:
            return self.picker
        return self.picker._replace(banned=tuple(x for ban in self.bans if length in ban.lengths for x in ban.tokens))


def processing_for(descriptions: list[Description | None], *, draws: bool) -> Processing | None:
    """None unless they are a repetition penalty, tokens that are banned at some lengths, and then the filters."""
    filters, count = split_filters(descriptions)
    bans = tuple(x for x in descriptions[:count] if isinstance(x, Suppression))
    others = [x for x in descriptions[:count] if not isinstance(x, Suppression)]
    penalties = [x.penalty for x in others if isinstance(x, TextRepeats) and type(x.starts) is int and not x.starts]
    if len(others) > 1 or len(penalties) < len(others) or None in penalties or (filters != Filters() and not draws):
        return None
    return Processing(Picker(filters if draws else None, penalties[0] if penalties else None), bans)

"""Reads a model's mask once, to find the texts among packed tokens and the range of keys that each token sees.

A text is a stretch of tokens that see nothing outside it, and that nothing outside it sees. So a padded row is one
text, and a row whose positions start again is several.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpatch.ops.attention.flash import TEXT_TILE
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels


class Texts(NamedTuple):
    """Both are of int32, and attention.h describes their rows as KeyRange and TextTileEntry."""

    ranges: Tensor  # [tokens, 2]
    tiles: Tensor  # [tiles, 4]


def _reference(mask: Tensor, places: Tensor, ranks: Tensor) -> Tensor:
    rows, length = places[0] // mask.shape[1], mask.shape[1]
    seen, seen_ranks = mask[rows, places[0] % length], ranks[rows]
    first, end = seen_ranks.where(seen, places.shape[1]).amin(1), seen_ranks.where(seen, -1).amax(1) + 1
    return torch.stack([first, end], 1) * ((first >= 0) & (seen.sum(1) == end - first))[:, None]


def _allocate(_: Tensor, places: Tensor, __: Tensor) -> Tensor:
    return places.new_empty((places.shape[1], 2))


def _launch(mask: Tensor, places: Tensor, ranks: Tensor) -> Tensor:
    ranges = _allocate(mask, places, ranks)
    kernels.key_ranges(with_dense_rows(mask), places.contiguous(), ranks.contiguous(), ranges)
    return ranges


# A token's range is empty if it sees no key, sees padding, or skips a real token between two that it sees.
key_ranges = define_op(
    "key_ranges",
    "(Tensor mask, Tensor places, Tensor ranks) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes={torch.bool, torch.int32},
)


def _tiles(starts: np.ndarray, count: int) -> np.ndarray:
    """Long texts come first, and in each its late tokens, so that no multiprocessor is left waiting at the end."""
    lengths = np.diff(starts, append=count)
    order = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[order], lengths[order]
    ends = (tiles := -(-lengths // TEXT_TILE)).cumsum()
    text = np.repeat(np.arange(len(tiles)), tiles)
    firsts, rounded_starts = ends[text] - 1 - np.arange(len(text)), (ends - tiles)[text]
    return np.stack([starts[text], lengths[text], firsts * TEXT_TILE, rounded_starts * TEXT_TILE], 1).astype(np.int32)


def find_texts(mask: Tensor, tokens: PackedTokens) -> Texts | None:
    """`mask` is [batch, length, length], true for the keys that a query sees. It waits for the GPU.

    None unless each real token sees one range of real tokens around itself, and the ranges only move forward.
    """
    ranges = key_ranges(mask, tokens.places, tokens.ranks)
    first, end = ranges.T.contiguous().cpu().numpy()
    own = np.arange(tokens.count, dtype=np.int32)
    if (first > own).any() or (end <= own).any() or (first[1:] < first[:-1]).any() or (end[1:] < end[:-1]).any():
        return None
    starts = np.flatnonzero(np.append(True, first[1:] == end[:-1]))
    return Texts(ranges, torch.from_numpy(_tiles(starts, tokens.count)).to(mask.device))

"""Made-up steps for the checks. They are small whatever a call's size is, and hold no caller's text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastpatch.compat.generation import Inputs, Model
from fastpatch.generation.paged import rows as paged_rows
from fastpatch.generation.paged.forms import TOKENS, CallForm
from fastpatch.generation.paged.rows import Row
from fastpatch.ops.attention.pages import PageLayout

_PERIOD = 65537  # of the made-up keys and values. It is a prime, so that no two heads or tokens are alike.
_SPREAD = 0.25
_FIRST_WORD = 3  # Earlier ids are often special, as the pad token is, whose embedding may be all zeros.


class Sample(NamedTuple):
    inputs: Inputs  # of one step, with a stock cache
    rows: list[Row]  # with the same keys in pages


def made_up(model: Model, form: CallForm, layout: PageLayout, lengths: Sequence[int], *, seed: int = 0) -> Sample:
    """For rows that have seen so many tokens. It draws from a generator of its own."""
    device, count, longest = model.device, len(lengths), max(lengths)
    generator = torch.Generator().manual_seed(seed)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.randint(_FIRST_WORD, _FIRST_WORD + 32, (count, 1), generator=generator, device="cpu") % vocabulary
    most = count * longest * max(map(math.prod, layout.heads)) + 16 * len(layout.heads)
    noise = torch.randn(min(most, _PERIOD), generator=generator, dtype=torch.float32, device="cpu") * _SPREAD
    noise = noise.to(layout.dtype).to(device).repeat(-(-most // _PERIOD))

    cache = form.new_cache()
    for number, (heads, size) in enumerate(layout.heads):
        shape = count, heads, longest, size
        keys, values = (noise[16 * number + skip :][: math.prod(shape)].view(shape) for skip in (0, 8))
        cache.update(keys, values, number)
    positions = torch.tensor(lengths, device="cpu")[:, None]
    mask = (torch.arange(longest, -1, -1, device="cpu") <= positions).long()
    rows = paged_rows.load(cache, layout, list(map(Row, lengths)))
    inputs = form.inputs(positions.to(device), mask.to(device), cache)
    return Sample(inputs | {TOKENS: tokens.to(device), "return_dict": True}, rows)

"""The host's view of a call's prompts: how long each is without its padding, and which ones are the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastpatch.compat.generation import Inputs
from fastpatch.generation.paged.forms import MASK, POSITIONS


@dataclass(frozen=True)
class Prompts:
    """Each list has an item for each row."""

    tokens: Tensor
    lengths: list[int]
    position_offsets: list[int]  # the position of a row's next token, minus its length
    twins: list[int]  # the first row that has the same prompt and adapter
    is_padded_on_the_left: bool  # and nowhere else
    counts_from_zero: bool  # whether each row's positions are those that generate makes up

    @classmethod
    def read(cls, input_ids: Tensor, model_kwargs: Inputs, adapters: Sequence[str | None]) -> "Prompts":
        """It waits for the GPU."""
        given = model_kwargs.get(MASK)
        parts = input_ids, torch.ones_like(input_ids) if given is None else given, model_kwargs[POSITIONS]
        rows = torch.stack([x.long().expand_as(input_ids) for x in parts], 1).cpu()
        tokens, mask, positions = rows.unbind(1)
        lengths, firsts = mask.sum(1, keepdim=True), dict[tuple[bytes, str | None], int]()
        places = torch.arange(-tokens.shape[1], 0, device="cpu") + lengths  # negative for padding on the left
        return cls(
            tokens=tokens,
            lengths=lengths[:, 0].tolist(),
            position_offsets=(positions[:, -1] + 1 - lengths[:, 0]).tolist(),
            twins=[firsts.setdefault((row.tobytes(), adapters[at]), at) for at, row in enumerate(rows.numpy())],
            is_padded_on_the_left=torch.equal(mask, (places >= 0).long()) and bool(lengths.all()),
            counts_from_zero=torch.equal(positions * mask, places * mask),
        )

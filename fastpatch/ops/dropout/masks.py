"""Which elements dropout keeps: a function of a seed and of an element's place, exactly as the kernels draw it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

LEVELS = 2**15  # the rate is rounded to a multiple of 1 / LEVELS
_WORD = 2**32 - 1


def levels_of(rate: float) -> int:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout: expected a rate from 0 to 1, got {rate}")
    return round(rate * LEVELS)


def new_seed(device: torch.device) -> Tensor:
    """Draws a seed from torch's generator, so that checkpointing repeats it and a graph's replay changes it."""
    return torch.randint(2**63 - 1, (1,), device=device)


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Philox4x32-7, on 32-bit words held in int64."""
    for index in range(7):
        first, third = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        mixed = (
            (third >> 32) ^ counter[1] ^ (key[0] + index * 0x9E3779B9),
            third,
            (first >> 32) ^ counter[3] ^ (key[1] + index * 0xBB67AE85),
            first,
        )
        counter = [word & _WORD for word in mixed]
    return counter


def drawn_factors(seed: Tensor, counter: list[Tensor], dropped_levels: int) -> Tensor:
    """Each counter gives eight factors along a new last axis: 0 for an element that is dropped, or else the scale."""
    words = torch.stack(philox(counter, [seed & _WORD, seed >> 32]), -1)
    kept = torch.stack([words, words >> 16], -1).flatten(-2) % LEVELS >= dropped_levels
    return kept * (LEVELS / max(LEVELS - dropped_levels, 1))


def factors(seed: Tensor, site: int, dropped_levels: int, shape: Sequence[int]) -> Tensor:
    """The scaled mask of a tensor. Uses of dropout that share a seed each have their own `site`."""
    count = math.prod(shape)
    eights = torch.arange(-(-count // 8), device=seed.device)
    counter = [eights & _WORD, eights >> 32, torch.full_like(eights, site), torch.zeros_like(eights)]
    return drawn_factors(seed, counter, dropped_levels).flatten()[:count].view(shape)

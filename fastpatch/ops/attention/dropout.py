"""Which attention weights dropout keeps: a function of a seed and of a weight's place, so no mask is ever stored."""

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


def factors(seed: Tensor, dropped_levels: int, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """The scaled dropout mask, [batch, heads, queries, keys], exactly as the kernels draw it."""
    # One counter serves the 8 weights that a lane holds of a tensor core's 16 x 16 operand.
    sizes = batch * heads, -(-queries // 16), -(-keys // 16), 32
    slab, row, column, lane = torch.meshgrid(*(torch.arange(n, device=seed.device) for n in sizes), indexing="ij")
    words = torch.stack(philox([row, column, slab, lane], [seed & _WORD, seed >> 32]), -1)
    kept = torch.stack([words, words >> 16], -1) % LEVELS >= dropped_levels
    # From lane 4g + t, word 2j + h and half e, to query 8h + g and key 8j + 2t + e.
    kept = kept.view(*sizes[:3], 8, 4, 2, 2, 2).permute(0, 1, 6, 3, 2, 5, 4, 7)
    kept = kept.reshape(batch, heads, 16 * sizes[1], 16 * sizes[2])[:, :, :queries, :keys]
    return kept * (LEVELS / max(LEVELS - dropped_levels, 1))

"""Which attention weights dropout keeps: a function of a seed and of a weight's place, so no mask is ever stored."""

import torch
from torch import Tensor

from fastpatch.ops.dropout.masks import drawn_factors


def factors(
    seed: Tensor, dropped_levels: int, batch: int, heads: int, queries: int, keys: int, first_entry: int = 0
) -> Tensor:
    """The scaled dropout mask, [batch, heads, queries, keys], of the batch entries from `first_entry` on."""
    # One counter serves the 8 weights that a lane holds of a tensor core's 16 x 16 operand.
    sizes = batch * heads, -(-queries // 16), -(-keys // 16), 32
    slab, row, column, lane = torch.meshgrid(*(torch.arange(n, device=seed.device) for n in sizes), indexing="ij")
    drawn = drawn_factors(seed, [row, column, first_entry * heads + slab, lane], dropped_levels)
    # From lane 4g + t, word 2j + h and half e, to query 8h + g and key 8j + 2t + e.
    drawn = drawn.view(*sizes[:3], 8, 4, 2, 2, 2).permute(0, 1, 6, 3, 2, 5, 4, 7)
    return drawn.reshape(batch, heads, 16 * sizes[1], 16 * sizes[2])[:, :, :queries, :keys]

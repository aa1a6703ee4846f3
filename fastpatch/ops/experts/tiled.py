"""Launches the grouped product that reads any weight, on any GPU with compute capability 8.0 or later."""

from torch import Tensor

from fastpatch.ops.core.launch_list import launch
from fastpatch.ops.core.layout import packed, packed_or_none
from fastpatch.ops.core.library import has_wgmma, kernels
from fastpatch.ops.experts.weights import fields_of
from fastpatch.ops.linear.experts import Gate
from fastpatch.ops.linear.weights import Weight

MOST_SLOTS_OF_SMALL_TILES = 32  # of an average expert. Hopper's tiles take as long for one slot as for 128.


def multiply_in_tiles(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    groups: tuple[Tensor, Tensor],
    bias: Tensor | None,
    weights: Tensor | None,
    gate: Gate | None,
    *,
    of_tokens: bool,
    transposed: bool = False,
) -> Tensor:
    """`out` has a row for each slot: sorted if x is of tokens, and else in the order of the slots."""
    is_for_hopper = has_wgmma(x.get_device()) and groups[0].numel() > MOST_SLOTS_OF_SMALL_TILES * len(weight)
    after = *map(packed_or_none, (bias, weights)), bool(gate), tuple(gate or Gate())
    launch(
        kernels.tiled_products,
        packed(x),
        *groups,
        of_tokens,
        *fields_of(weight, transposed),
        *after,
        out,
        is_for_hopper,
    )
    return out

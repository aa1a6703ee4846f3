"""Chooses how the linear kernels cut a product up. It goes by sizes alone, so a call always gives the same bits."""

import functools
from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    splits: int  # the blocks that share a tile's depth, or 0 for the persistent kernel


@functools.lru_cache(maxsize=4096)
def tiling_for(rows: int, widths: tuple[int, ...], depth: int, is_activated: bool, index: int) -> Tiling | None:
    """None if cuBLAS is faster."""
    processors = torch.cuda.get_device_properties(index).multi_processor_count

    def tiles(r: int, c: int) -> int:
        return -(-rows // r) * sum(-(-w // c) for w in widths)

    if tiles(128, 128) >= 0.7 * processors:
        return Tiling(128, 128, 0, 0)
    r = 128 if rows > 64 and tiles(64, 64) > processors else 64
    return Tiling(r, 64, 0, max(1, min(8, processors // tiles(r, 64), depth // 256)))

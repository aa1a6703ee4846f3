"""Chooses how the linear kernels cut a product up. It goes by sizes alone, so a call always gives the same bits.

Each way gets an estimate of its time, and the least wins. All times are in microseconds, fitted to an H100's.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    stages: int  # the steps of the depth that a block holds at once


class Tiling(NamedTuple):
    tile: Tile
    splits: int  # the blocks that share a tile's depth, or 0 for the persistent kernel


class Product(NamedTuple):
    """The sizes of one launch."""

    rows: int
    widths: tuple[int, ...]  # of its weights
    depth: int
    itemsize: int
    has_epilogue: bool  # an activation or a residual, for which cuBLAS would need another launch

    @property
    def steps(self) -> int:
        return math.ceil(self.depth * self.itemsize / _STEP_BYTES)

    def tiles(self, rows: int, columns: int) -> int:
        return math.ceil(self.rows / rows) * sum(math.ceil(width / columns) for width in self.widths)


class _Cost(NamedTuple):
    launch: float
    round: float  # for each further block that a multiprocessor takes, beside its steps
    step: float  # of a block that has its multiprocessor to itself
    shared_step: float  # of one among others
    split: float  # for each block of a cluster


PERSISTENT = Tiling(Tile(128, 128, 6), 0)
SPLIT_TILES = {  # that have a kernel, by the bytes of an element
    2: {
        Tile(64, 64, 6): _Cost(2.0, 0.4, 0.17, 0.17, 0.3),
        Tile(64, 128, 4): _Cost(2.0, 0.4, 0.25, 0.25, 0.3),
        Tile(128, 64, 4): _Cost(2.0, 0.4, 0.25, 0.25, 0.3),
        Tile(128, 64, 8): _Cost(2.0, 0.4, 0.2, 0.2, 0.3),
        Tile(128, 128, 6): _Cost(3.0, 2.0, 0.33, 0.33, 0.5),
    },
    4: {
        Tile(64, 64, 5): _Cost(2.0, 0.4, 0.42, 0.32, 0.3),
        Tile(64, 128, 3): _Cost(2.5, 0.6, 0.75, 0.55, 0.4),
        Tile(128, 128, 5): _Cost(3.0, 2.5, 1.1, 1.1, 0.6),
    },
}
_STEP_BYTES, _SPLITS = 128, (1, 2, 3, 4, 6)


def _estimates(product: Product, processors: int) -> Iterator[tuple[float, Tiling | None]]:
    if product.itemsize == 2:
        rounds = math.ceil(product.tiles(256, 128) / (processors // 2))
        yield 4.5 + rounds * product.steps * 0.32, PERSISTENT
    for tile, cost in SPLIT_TILES[product.itemsize].items():
        tiles = product.tiles(tile.rows, tile.columns)
        for splits in _SPLITS:
            if splits > 1 and (tiles * splits > processors or splits > product.steps):
                break
            rounds, steps = math.ceil(tiles * splits / processors), math.ceil(product.steps / splits)
            work = rounds * steps * (cost.shared_step if rounds > 1 else cost.step) + (rounds - 1) * cost.round
            yield cost.launch + work + (splits > 1) * splits * cost.split, Tiling(tile, splits)


@functools.lru_cache(maxsize=4096)
def tiling_for(product: Product, index: int) -> Tiling | None:
    """For the GPU with this index. None if cuBLAS is faster."""
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    return min(_estimates(product, processors), key=lambda estimate: estimate[0])[1]

"""Chooses how the linear kernels cut a product up. It goes by sizes alone, so a call always gives the same bits.

Each way gets an estimate of its time, and the least wins. All times are in microseconds, fitted to an H100 and
an H200 on the layers of six models, from MiniLM to Llama 8B, with 4 to 20,000 rows.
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
    is_alone: bool = False  # whether each block gets a multiprocessor to itself


class ProductShape(NamedTuple):
    """The sizes of one launch."""

    rows: int  # rounded up to ROW_STEP, so that many calls share a choice
    widths: tuple[int, ...]  # of its weights
    depth: int
    itemsize: int
    has_epilogue: bool  # an activation or a residual, for which cuBLAS would need another launch
    is_streamed: bool = False  # whether it is in a decode step, whose weights come from memory and not from L2

    @property
    def steps(self) -> int:
        return math.ceil(self.depth * self.itemsize / _STEP_BYTES)

    def tiles(self, rows: int, columns: int) -> int:
        return math.ceil(self.rows / rows) * sum(math.ceil(width / columns) for width in self.widths)


class _Cost(NamedTuple):
    """Blocks run in rounds, of one on each multiprocessor."""

    launch: float
    further_round: float
    step: float  # however many blocks there are
    step_of_a_round: float
    step_of_a_full_gpu: float  # The blocks share L2, so this grows with each one.
    split: float  # for each block of a cluster


ROW_STEP = 64
PERSISTENT = Tiling(Tile(128, 128, 6), 0)
SPLIT_TILES = {  # that have a kernel, by the bytes of an element
    2: {
        Tile(64, 64, 6): _Cost(1.6, 1.0, 0.076, 0.075, 0.074, 0.52),
        Tile(64, 128, 4): _Cost(1.8, 1.3, 0.126, 0.097, 0.137, 0.7),
        Tile(128, 64, 4): _Cost(1.75, 1.3, 0.084, 0.11, 0.142, 0.79),
        Tile(128, 64, 8): _Cost(2.2, 2.3, 0.0, 0.136, 0.138, 0.79),
        Tile(128, 128, 6): _Cost(3.4, 2.9, 0.0, 0.242, 0.168, 1.09),
        Tile(128, 192, 5): _Cost(4.2, 4.0, 0.0, 0.36, 0.21, 1.6),
    },
    4: {
        Tile(64, 64, 5): _Cost(2.8, 0.96, 0.179, 0.235, 0.108, 0.26),
        Tile(64, 128, 3): _Cost(3.9, 1.2, 0.327, 0.342, 0.293, 0.49),
    },
}
_STEP_BYTES, _SPLITS = 128, (1, 2, 3, 4, 6)
_SHARE_IN_LARGE_CLUSTERS = 0.88  # A cluster lies within one group of multiprocessors, so some of those stay idle.
_LEAST_GAIN_OF_CUBLAS = 12.0  # With a launch of cuBLAS's in it, a layer has no launch list, which costs the host more.
_FEWEST_STREAMED_STEPS, _MOST_LONE_ROWS, _LARGE_WEIGHT = 4, 128, 2**22


def _room(processors: int, splits: int) -> float:
    """The blocks that can run at once, with one on each multiprocessor."""
    return processors if splits < 3 else processors * _SHARE_IN_LARGE_CLUSTERS


def _split_estimates(product: ProductShape, processors: int) -> Iterator[tuple[float, Tiling]]:
    for tile, cost in SPLIT_TILES[product.itemsize].items():
        for splits in _SPLITS:
            blocks, steps = product.tiles(tile.rows, tile.columns) * splits, math.ceil(product.steps / splits)
            if splits > 1 and (blocks > 2 * processors or 2 * splits > product.steps):
                break
            rounds = math.ceil(blocks / _room(processors, splits))
            step = cost.step + rounds * cost.step_of_a_round + blocks / processors * cost.step_of_a_full_gpu
            fixed = cost.launch + (rounds - 1) * cost.further_round + (splits * cost.split if splits > 1 else 0)
            yield fixed + steps * step, Tiling(tile, splits)


def _persistent_estimate(product: ProductShape, processors: int) -> float:
    """Its blocks come in pairs, one above the other. The steps of a deep product are slower."""
    step = 0.376 if product.steps <= 32 else 0.41
    return 3.9 + step * product.steps * math.ceil(product.tiles(256, 128) / (processors // 2))


def _cublas_estimate(product: ProductShape) -> float:
    """In a half type: its launches, the slower of its products and its reading of weights, and the epilogue."""
    weights, results = sum(product.widths) * product.depth, sum(product.widths) * product.rows
    products = max(weights * product.rows / 3.66e8, weights / 1.35e6)
    return 2.7 * len(product.widths) + products + (2.7 + results / 1.35e6 if product.has_epilogue else 0)


def _fastest(product: ProductShape, processors: int) -> Tiling | None:
    ways: list[tuple[float, Tiling | None]] = [*_split_estimates(product, processors)]
    if product.itemsize == 2:
        ways.append((_persistent_estimate(product, processors), PERSISTENT))
        ways.append((_cublas_estimate(product) + (0 if product.is_streamed else _LEAST_GAIN_OF_CUBLAS), None))
    return min(ways, key=lambda way: way[0])[1]


def _streamed(product: ProductShape, processors: int) -> Tiling | None:
    """In a half type. A few rows are bound by the weights that are under way, so the most blocks are the fastest."""
    if product.rows > ROW_STEP:
        # cuBLAS is faster on a large product that is alone, as the norm that follows can add its residual.
        is_large = product.rows > _MOST_LONE_ROWS and product.widths[0] * product.depth >= _LARGE_WEIGHT
        return None if is_large and len(product.widths) == 1 else _fastest(product, processors)
    narrow, wide, *_ = SPLIT_TILES[2]
    if (tiles := product.tiles(narrow.rows, narrow.columns)) > 2 * processors:
        return Tiling(wide, 1)
    fitting = (x for x in _SPLITS if tiles * x <= _room(processors, x) and product.steps >= x * _FEWEST_STREAMED_STEPS)
    return Tiling(narrow, max(fitting, default=1))


@functools.lru_cache(maxsize=4096)
def tiling_for(product: ProductShape, index: int) -> Tiling | None:
    """For the GPU with this index. None if cuBLAS is faster, which in fp32 it is not."""
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    if not (product.is_streamed and product.itemsize == 2):
        return _fastest(product, processors)
    if (tiling := _streamed(product, processors)) is None:
        return None
    blocks = product.tiles(tiling.tile.rows, tiling.tile.columns) * tiling.splits
    return tiling._replace(is_alone=blocks <= _room(processors, tiling.splits))

"""How a product with packed weights is cut into tiles, and how their stages are shared among the GPU's blocks."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.launch_list import new_empty
from fastpatch.ops.core.library import has_wgmma

# By a tile's rows, the outputs that it may have. Narrow tiles leave fewer partial sums, which suits small weights.
_HOPPER_TILES = {16: (256,), 32: (128, 256), 64: (128, 256), 128: (256,)}
_PORTABLE_TILES = {64: (128,)}
_PORTABLE_MOST_ROWS = 128
_STAGE_BITS = 512  # of each row of a weight


class PackedShape(NamedTuple):
    rows: int
    inputs: int
    widths: tuple[int, ...]
    bits: int
    is_bare: bool  # whether it is one layer with a contiguous result, and no step after its bias


class PackedTiling(NamedTuple):
    rows: int  # of a tile
    outputs: int
    is_for_hopper: bool
    span: int  # the stages that a block takes
    scratch: int  # fp32 values, for the sums of the blocks that share a tile

    def fields(self, x: Tensor) -> tuple[Any, ...]:
        """The kernel's MatvecTiling."""
        return *self[:-1], new_empty(x, (self.scratch,), torch.float32) if self.scratch else None


def most_rows(x: Tensor) -> int:
    """Past this, it is faster to unpack any weight once than in every tile."""
    return 768 if not x.is_cuda or has_wgmma(x.get_device()) else _PORTABLE_MOST_ROWS


def _unpacked_estimate(shape: PackedShape) -> float:
    """Of two launches, which write the plain weight and multiply by it."""
    weights = sum(shape.widths) * shape.inputs
    return 5 + weights * (2 + shape.bits / 8) / 2.9e6 + weights * max(shape.rows / 3.7e8, 1 / 2e6)


def _estimates(shape: PackedShape, is_for_hopper: bool, processors: int) -> Iterator[tuple[float, PackedTiling]]:
    tiles = _HOPPER_TILES if is_for_hopper else _PORTABLE_TILES
    rows = next((x for x in tiles if x >= shape.rows), max(tiles))
    for outputs in tiles[rows]:
        for time, span, scratch in _spans(shape, rows, outputs, processors):
            yield time, PackedTiling(rows, outputs, is_for_hopper, span, scratch)


def _spans(shape: PackedShape, rows: int, outputs: int, processors: int) -> Iterator[tuple[float, int, int]]:
    """The one that keeps every block busy, and longer ones that no tile ends within, after their time on an H100."""
    stages, across = math.ceil(shape.inputs * shape.bits / _STAGE_BITS), sum(-(-x // outputs) for x in shape.widths)
    tiles = across * math.ceil(shape.rows / rows)
    least = math.ceil(tiles * stages / processors)
    aligned = [span for span in range(least, least + stages) if span % stages == 0 or stages % span == 0]
    stage_time = (0.75 + rows / shape.bits / 36) * (1 if outputs == 256 else 0.65)  # in microseconds
    tile_time = min(rows, shape.rows) * outputs / 2**14  # to store a tile's sums
    for span in {least, *aligned}:
        blocks = math.ceil(tiles * stages / span)
        slots = math.ceil(stages / span) if span in aligned else math.ceil((stages - 1) / span) + 1
        visits = math.ceil(span / stages) + (span not in aligned)  # of a block, to tiles
        time = span * stage_time + visits * (1.5 + tile_time)
        if shape.is_bare and slots == 1 and shape.widths[0] % 2 == 0:
            yield time, span, 0
        else:
            time += 2.5 + blocks * visits * tile_time / 24 + slots / 10
            yield time, span, slots * shape.rows * across * outputs


@functools.lru_cache(maxsize=4096)
def packed_tiling(shape: PackedShape, index: int) -> PackedTiling | None:
    """For the GPU with this index. None for a bare product that is faster on an unpacked weight."""
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    time, tiling = min(_estimates(shape, has_wgmma(index), processors))
    return None if shape.is_bare and shape.rows > _PORTABLE_MOST_ROWS and _unpacked_estimate(shape) < time else tiling

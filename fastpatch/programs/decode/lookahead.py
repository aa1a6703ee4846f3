"""Keeps L2 a fixed number of bytes ahead of a step's linear layers, so that memory is busy between their launches."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fastpatch.ops.linear.matvec import MOST_UPCOMING, ByteRange, Matvec
from fastpatch.ops.linear.weights import Weight, byte_range

# What an H100 reads in the gap between two launches. From 10 MB on, a step is slower than with none. Only Hopper and
# later GPUs act on the hint, and their L2 holds several times as much.
BYTES_AHEAD = 5 * 2**20

Reads = list[tuple[Tensor, int]]  # of one launch: where each weight starts, and its bytes


def order_of(launches: list[Reads]) -> list[list[tuple[int, int]]]:
    """Equal for runs that read the same weights in the same launches."""
    return [[(x.data_ptr(), size) for x, size in reads] for reads in launches]


def _size(reads: Reads) -> int:
    return sum(size for _, size in reads)


class Lookahead:
    """Serves one run. `order` is what each launch read in the last run, and is brought up to date."""

    def __init__(self, order: list[Reads]) -> None:
        self._earlier, self._order = order.copy(), order
        order.clear()
        self._asked = 0  # of the bytes that follow the last launch's

    def run(self, launch: Matvec) -> None:
        """Runs the next launch, which asks for the weights of later ones."""
        replace(launch, upcoming=self.after([layer.weight for layer in launch.layers])).run()

    def after(self, weights: Sequence[Weight]) -> list[ByteRange]:
        """What the next launch, which reads these weights, should ask for."""
        self._order.append(reads := list(map(byte_range, weights)))
        start = max(self._asked - _size(reads), 0)
        stop = self._asked = BYTES_AHEAD
        ranges = []
        for later in self._earlier[len(self._order) :]:
            if start < (total := _size(later)) and total:
                # A launch works through all its weights at once, so each gives the same share.
                shares = [(x, max(start, 0) * size // total, min(stop, total) * size // total) for x, size in later]
                ranges += [ByteRange(x, first, last - first) for x, first, last in shares]
            start, stop = start - total, stop - total
            if stop <= 0:
                break
        return ranges[:MOST_UPCOMING]

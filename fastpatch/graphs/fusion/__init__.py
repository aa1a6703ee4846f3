"""Rules over the operators of a recorded run, one a file. Watching every operator is slow, but a graph pays once."""

import contextlib
from collections.abc import Collection, Iterator

from fastpatch.graphs.fusion import activation, add, attention, cache_write, linear, norm, rope
from fastpatch.graphs.fusion.launches import Launches

_RULES = linear.RULES | norm.RULES | add.RULES | activation.RULES | rope.RULES | cache_write.RULES | attention.RULES


@contextlib.contextmanager
def fused(weights: Collection[int], *, poisons: bool = False) -> Iterator[None]:
    """Fuses what runs inside. `weights` are the storages that the run does not write, and so may be read early.

    With `poisons`, an output holds NaN until it is written, which exposes a reader that bypasses torch's operators.
    """
    with Launches(_RULES, weights, poisons=poisons) as launches, attention.DecodeAttention(launches):
        yield

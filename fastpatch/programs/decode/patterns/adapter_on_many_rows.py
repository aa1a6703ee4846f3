"""LoRA on more rows than a matrix-vector launch adapts becomes a call of our op, before any launch takes its layer."""

from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.patterns import adapter
from fastpatch.programs.decode.trace import Trace

KIND = "mlp"


def apply(trace: Trace) -> None:
    adapter.apply(trace, fewest_rows=matvec.MOST_ADAPTED_ROWS + 1)

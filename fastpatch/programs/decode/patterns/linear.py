"""A product of a few rows with a weight becomes a launch of one linear layer, which later patterns extend."""

from fastpatch.programs.decode.matvecs import replace_with_layer
from fastpatch.programs.decode.trace import PRODUCTS, Trace, factors_of

KIND = "mlp"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(*PRODUCTS):
        replace_with_layer(trace, [node], *factors_of(node))

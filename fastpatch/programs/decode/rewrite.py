"""The patterns, in the order in which they apply. An earlier one has the first claim on an operator."""

from collections.abc import Sequence
from types import ModuleType

from fastpatch.programs.decode.patterns import (
    activation,
    adaptations,
    adapter,
    adapter_on_many_rows,
    add_after_norm,
    add_before_norm,
    bias,
    cache_epilogue,
    decode_attention,
    eager_attention,
    early_reads,
    experts,
    head_norms,
    latent_attention,
    linear,
    many_rows,
    new_token,
    outputs,
    pointwise,
    prologue,
    quantized,
    recurrent,
    residual,
    rope_epilogue,
    routing,
    scaling,
    shared_input,
)
from fastpatch.programs.decode.trace import Trace

# These see the whole trace, and join its operators into our launches.
FUSIONS = (
    eager_attention,
    latent_attention,
    decode_attention,
    quantized,
    adapter_on_many_rows,
    linear,
    bias,
    adapter,
    scaling,
    experts,
    recurrent,
    add_after_norm,
    head_norms,
    activation,
    adaptations,
    residual,
    shared_input,
    rope_epilogue,
    cache_epilogue,
    new_token,
    prologue,
    many_rows,
    add_before_norm,
)
# These see the nodes that are about to run, and decide how each is launched.
LOWERINGS = routing, pointwise, early_reads, outputs


def _apply(patterns: Sequence[ModuleType], trace: Trace) -> None:
    for pattern in patterns:
        if trace.run.allows(getattr(pattern, "KIND", None)):
            pattern.apply(trace)
            if trace.is_edited:
                trace.set_nodes(trace.nodes)


def fuse(trace: Trace) -> None:
    _apply(FUSIONS, trace)


def lower(trace: Trace) -> None:
    _apply(LOWERINGS, trace)

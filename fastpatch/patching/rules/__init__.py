"""The registry. A rule gives a Verdict for a module that looks like its kind, and None for any other.

Each rule sees the whole model before the next does, so a later rule can build on an earlier one's verdicts.
"""

from fastpatch.patching.rules import (
    activation,
    experts,
    gated_norm,
    layer,
    mlp,
    norm,
    packed_experts,
    quantized,
    recurrence,
    rope,
)
from fastpatch.patching.t5 import stack_rule as t5

RULES = (
    quantized.examine,
    norm.examine,
    gated_norm.examine,
    activation.examine,
    packed_experts.examine,
    mlp.examine,
    experts.examine,
    t5.examine,
    rope.examine,
    recurrence.examine,
)
KINDS = ("rms_norm", "layer_norm", "activation", mlp.KIND, "attention", recurrence.KIND, layer.KIND)

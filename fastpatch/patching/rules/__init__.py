"""The registry. A rule gives a Verdict for a module that looks like its kind, and None for any other.

Each rule sees the whole model before the next does, so a later rule can build on an earlier one's verdicts.
"""

from fastpatch.patching.rules import gated_norm, norm

RULES = (norm.examine, gated_norm.examine)
KINDS = ("rms_norm", "layer_norm")

"""A layer that no other rule has patched. Any patched layer can run as a program, so this patch does nothing more."""

from typing import Any

from torch import nn

from fastpatch.compat import modeling
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Verdict
from fastpatch.patching.swap import Patched

KIND = "layer"


class PlainLayer(Patched):
    label = "FastLayer"
    _fastpatch_plan: str | None  # why it has no patch that does more

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


def add_to(findings: Findings, modules: list[nn.Module]) -> None:
    for module in filter(modeling.is_layer, modules):
        earlier = findings.verdicts.get(module, Verdict(KIND))
        if earlier.mixin is None and not modeling.is_model(module):
            findings.verdicts[module] = Verdict(
                KIND, PlainLayer, earlier.reason, guards=findings.remember(module, guards_for)
            )

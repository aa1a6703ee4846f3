"""Attention that reaches SDPA, through transformers' table or directly, and that no other rule has patched.

Its own forward runs, with only that function replaced, so there is nothing to probe.
"""

from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling, portable
from fastpatch.patching import sdpa
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Verdict
from fastpatch.patching.swap import Patched, stock_class

KIND = "attention"


class PatchedAttention(Patched):
    label = "FastAttention"
    _fastpatch_has_programs = True
    _fastpatch_plan: str | None  # why it has no patch that does more

    def obstacle(self) -> str | None:
        implementation = portable.implementation_of(self) or "sdpa"
        return super().obstacle() or (None if implementation == "sdpa" else f"it uses {implementation}, not sdpa")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self._fastpatch_guards.broken(self):
            return super().forward(*args, **kwargs)
        return sdpa.redirected(super().forward.__func__)(self, *args, **kwargs)  # type: ignore[attr-defined]


def add_to(findings: Findings, modules: list[nn.Module]) -> None:
    """Gives the patch to each attention that is still stock, also if another rule has found a reason to leave it."""
    reaches_sdpa = {cls: bool(sdpa.redirections(cls.forward)) for cls in set(map(stock_class, modules))}
    for module in modules:
        earlier = findings.verdicts.get(module, Verdict(KIND))
        if reaches_sdpa[stock_class(module)] and earlier.mixin is None and not modeling.is_model(module):
            guards = findings.remember(module, guards_for)
            findings.verdicts[module] = Verdict(KIND, PatchedAttention, earlier.reason, guards=guards)

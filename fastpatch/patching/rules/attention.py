"""Attention that goes through transformers' SDPA function, and has no rotation that the RoPE rule can take.

Its own forward runs, with only that function replaced, so there is nothing to probe.
"""

import inspect
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.patching.overlay import with_globals
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Verdict
from fastpatch.patching.rules import rope
from fastpatch.patching.sdpa import DENSE_ATTENTION
from fastpatch.patching.small_calls import is_small_call
from fastpatch.patching.swap import Patched, stock_class

_TABLE = modeling.ATTENTION_TABLE, DENSE_ATTENTION


class PatchedAttention(Patched):
    label = "FastAttention"

    def obstacle(self) -> str | None:
        implementation = modeling.attention_implementation(self)
        return super().obstacle() or (None if implementation == "sdpa" else f"it uses {implementation}, not sdpa")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_small_call(args, kwargs) or is_compiling() or self._fastpatch_guards.broken(self):
            return super().forward(*args, **kwargs)
        return with_globals(super().forward.__func__, _TABLE)(self, *args, **kwargs)  # type: ignore[attr-defined]


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not module._modules or modeling.is_model(module) or not modeling.is_config(vars(module).get("config")):
        return None
    forward = stock_class(module).forward
    if not rope.uses_attention_table(forward) or "position_bias" in inspect.signature(forward).parameters:
        return None
    return findings.remember(module, _judge)


def _judge(module: nn.Module) -> Verdict:
    return Verdict("attention", PatchedAttention, guards=guards_for(module))

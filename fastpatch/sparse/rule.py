"""Causal self-attention that goes through transformers' SDPA function, which is ordinary softmax attention.

Unlike the other rules it runs only on request, and builds on the RoPE rule's verdict for the same module.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.ops.sparse.config import SparseAttentionConfig
from fastpatch.patching.cpu_steps import is_cpu_step
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Verdict
from fastpatch.patching.rules import rope
from fastpatch.patching.sdpa import redirected, uses_attention_table, why_not_original
from fastpatch.patching.swap import Patched, stock_class
from fastpatch.sparse.attention import SPARSE_ATTENTION, Tally


@dataclass(frozen=True)
class SparsePlan:
    config: SparseAttentionConfig
    rope: rope.RopePlan | None
    tally: Tally = field(default_factory=Tally)


class PatchedSparseAttention(Patched):
    _fastpatch_never_skipped = "has sparse attention"  # which notes the density that it reaches
    label = "FastSparseAttention"
    _fastpatch_plan: SparsePlan

    def obstacle(self) -> str | None:
        met = self._fastpatch_plan.tally.obstacle
        return _why_dense(self) or why_not_original() or (met and f"it is not sparse, as its last call had {met}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().forward(*args, **kwargs)
        forward, plan = super().forward.__func__, self._fastpatch_plan.rope  # type: ignore[attr-defined]
        if (
            plan
            and not is_cpu_step(args, kwargs)
            and (fused := rope.fused_forward(self, forward, plan, SPARSE_ATTENTION))
        ):
            return fused(self, *args, **kwargs)
        return redirected(forward, SPARSE_ATTENTION)(self, *args, **kwargs)


def _is_causal_attention(module: Any) -> bool:
    return (
        getattr(module, "is_causal", None) is True
        and isinstance(getattr(module, "layer_idx", None), int)
        and hasattr(module, "config")
        and uses_attention_table(stock_class(module).forward)
    )


def _why_dense(module: Any) -> str | None:
    config = module.config
    if getattr(config, "is_encoder_decoder", False) or getattr(module, "is_cross_attention", False):
        return "it is not the self-attention of a causal language model"
    if (implementation := modeling.attention_implementation(module)) != "sdpa":
        return f"it uses {implementation} attention, not attn_implementation='sdpa'"
    if modeling.has_window(config, module.layer_idx):
        return "it has a sliding window"
    if getattr(module, "attn_logit_softcapping", None) is not None:
        return "it soft-caps its scores"
    return None


def add_to(verdicts: dict[nn.Module, Verdict], model: nn.Module, config: SparseAttentionConfig) -> list[str]:
    """Changes the verdicts of the layers that can be sparse. Returns why the others cannot."""
    if lack := modeling.lacks(*modeling.ATTENTION_INTERFACE):
        return [lack]
    reasons = []
    for module in filter(_is_causal_attention, model.modules()):
        if reason := _why_dense(module):
            reasons.append(reason)
        else:
            earlier = verdicts.get(module)
            if not earlier or earlier.mixin is not rope.PatchedRopeAttention:
                earlier = Verdict("attention", guards=guards_for(module))
            verdicts[module] = replace(earlier, mixin=PatchedSparseAttention, plan=SparsePlan(config, earlier.plan))
    return reasons


def plans_of(model: nn.Module) -> list[SparsePlan]:
    return [module._fastpatch_plan for module in model.modules() if isinstance(module, PatchedSparseAttention)]


def densities(model: nn.Module) -> tuple[float | None, float | None]:
    """The share of blocks kept in prefill and in decode, each None if no attention was sparse."""
    totals = [plan.tally.total() for plan in plans_of(model)]
    prefill, decode = sum(totals).tolist() if totals else [(0, 0)] * 2  # type: ignore[union-attr]
    return tuple(kept / visible if visible else None for kept, visible in (prefill, decode))  # type: ignore[return-value]

"""Self-attention that goes through SDPA, which is ordinary softmax attention.

Unlike the other rules it runs only on request, and builds on the RoPE rule's verdict for the same module.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling, other_libraries
from fastpatch.ops.sparse.config import SparseAttentionConfig
from fastpatch.patching import sdpa
from fastpatch.patching.cpu_steps import is_cpu_step
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Verdict, is_scripted
from fastpatch.patching.rules import attention, rope
from fastpatch.patching.swap import Patched, stock_class
from fastpatch.sparse.attention import SPARSE_ATTENTION, SparsePlan, Tally
from fastpatch.sparse.non_causal import NON_CAUSAL_ATTENTION, NonCausalPlan, SparseSdpa, is_given_a_context


class SparseLayer(Patched):
    label = "FastSparseAttention"
    _fastpatch_plan: SparsePlan

    def obstacle(self) -> str | None:
        met = self._fastpatch_plan.tally.obstacle
        return _why_dense(self) or (met and f"it is not sparse, as its last call had {met}")

    def _fastpatch_run(self, table: sdpa.Table, args: Any, kwargs: Any) -> Any:
        """Runs the stock forward with this table of attention functions."""
        forward, plan = super().forward.__func__, self._fastpatch_plan.rope  # type: ignore[attr-defined]
        if plan and not is_cpu_step(args, kwargs) and (fused := rope.fused_forward(self, forward, plan, table)):
            return fused(self, *args, **kwargs)
        return sdpa.redirected(forward, table)(self, *args, **kwargs)


class PatchedSparseAttention(SparseLayer):
    _fastpatch_never_skipped = "has sparse attention"  # which notes the density that it reaches

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().forward(*args, **kwargs)
        return self._fastpatch_run(SPARSE_ATTENTION, args, kwargs)


class PatchedNonCausalAttention(SparseLayer):
    _fastpatch_has_programs = True
    _fastpatch_plan: NonCausalPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().forward(*args, **kwargs)
        if is_given_a_context(args, kwargs):
            return self._fastpatch_run(sdpa.DENSE_ATTENTION, args, kwargs)
        if _uses_table(self):
            return self._fastpatch_run(NON_CAUSAL_ATTENTION, args, kwargs)
        with SparseSdpa(self._fastpatch_plan):
            return self._fastpatch_run(sdpa.DENSE_ATTENTION, args, kwargs)


def _uses_table(module: nn.Module) -> bool:
    return hasattr(module, "config") and sdpa.uses_attention_table(stock_class(module).forward)


def _patch_for(module: Any, earlier: Verdict | None) -> type[SparseLayer] | None:
    """None for a module that is no self-attention of ours to take, such as T5's, whose patch adds a bias."""
    if getattr(module, "is_causal", None) is True:
        has_place = isinstance(getattr(module, "layer_idx", None), int)
        return PatchedSparseAttention if has_place and _uses_table(module) else None
    if is_scripted(module) or getattr(module, "is_decoder", False) or getattr(module, "is_cross_attention", False):
        return None
    reaches_sdpa = earlier and earlier.mixin in (attention.PatchedAttention, rope.PatchedRopeAttention)
    if reaches_sdpa and sdpa.redirections(stock_class(module).forward):
        return PatchedNonCausalAttention
    return PatchedNonCausalAttention if other_libraries.has_attention_processor(module) else None


def _why_dense(module: Any) -> str | None:
    if not _uses_table(module):
        return None
    config, index = module.config, getattr(module, "layer_idx", None)
    is_in_seq2seq = getattr(config, "is_encoder_decoder", False) or getattr(module, "is_cross_attention", False)
    if is_in_seq2seq and getattr(module, "is_causal", False):
        return "it is not the self-attention of a causal language model"
    if (implementation := modeling.attention_implementation(module)) != "sdpa":
        return f"it uses {implementation} attention, not attn_implementation='sdpa'"
    if isinstance(index, int) and modeling.has_window(config, index):
        return "it has a sliding window"
    if getattr(module, "attn_logit_softcapping", None) is not None:
        return "it soft-caps its scores"
    return sdpa.why_not_original() if isinstance(module, SparseLayer) else None


def add_to(verdicts: dict[nn.Module, Verdict], model: nn.Module, config: SparseAttentionConfig) -> list[str]:
    """Changes the verdicts of the layers that can be sparse. Returns why the others cannot."""
    if lack := modeling.lacks(*modeling.ATTENTION_INTERFACE):
        return [lack]
    reasons = []
    shared: dict[type, Tally] = defaultdict(Tally)
    for module in model.modules():
        if not (mixin := _patch_for(module, earlier := verdicts.get(module))):
            continue
        if reason := _why_dense(module):
            reasons.append(reason)
            continue
        if not earlier or earlier.mixin is not rope.PatchedRopeAttention:
            earlier = Verdict(attention.KIND, guards=guards_for(module))
        plan = SparsePlan(config, earlier.plan)
        if mixin is PatchedNonCausalAttention:
            plan = NonCausalPlan(config, earlier.plan, shared[stock_class(module)])
        verdicts[module] = replace(earlier, mixin=mixin, plan=plan)
    return reasons


def plans_of(model: nn.Module, patch: type[SparseLayer] = PatchedSparseAttention) -> list[SparsePlan]:
    """By default those of causal layers, which alone bear on a decode step."""
    return [module._fastpatch_plan for module in model.modules() if isinstance(module, patch)]


def densities(model: nn.Module) -> tuple[float | None, float | None]:
    """The share of blocks kept in prefill and in decode, each None if no attention was sparse."""
    totals = [tally.total() for tally in {plan.tally for plan in plans_of(model, SparseLayer)}]
    prefill, decode = sum(totals).tolist() if totals else [(0, 0)] * 2  # type: ignore[union-attr]
    return tuple(kept / visible if visible else None for kept, visible in (prefill, decode))  # type: ignore[return-value]

"""Quantised experts run on our kernels at any number of rows, and so need none from the hub."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import experts, kernels, packed_experts
from fastpatch.compat.packed_experts import UnknownExperts
from fastpatch.guards.patches import Guards, Setting
from fastpatch.ops.core.dispatch import HALF_TYPES, is_plain_float, is_transformed
from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.ops.experts.weights import is_swizzled
from fastpatch.patching.hooks import is_watched
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import experts as plain
from fastpatch.patching.rules.mlp import KIND
from fastpatch.patching.swap import Patched, has_foreign_forward, stock_class


def _run(operands: ExpertWeights, gate: Any, fused_gate: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    index, weights = experts.rerouted(index, weights)
    is_trained = needs_gradient(x, weights, operands.up_bias, operands.down_bias)
    result = None if is_trained else experts.in_place(x, index, weights, operands, getattr(gate, "reference", gate))
    return expert_block(x, index, weights, operands, fused_gate) if result is None else result


class _PatchedPacked(Patched):
    label = "FastPackedExperts"
    _fastpatch_reads_packed_experts = True

    def obstacle(self) -> str | None:
        operands = self._operands()
        return operands if isinstance(operands, str) else None

    def _operands(self) -> ExpertWeights | str:
        """Or else the reason why calls go to stock."""
        if reason := super().obstacle():
            return reason
        if packed_experts.runs_other_code(self):
            return "it runs on other code than transformers' usual kernels"
        if packed_experts.is_parallel(self):
            return "its experts are spread over several processes"
        try:
            operands = packed_experts.operands_of(self)
        except UnknownExperts as error:
            return str(error)
        is_ready = all(plain.has_kernel_at(x.data) and x.is_aligned() for x in (operands.up, operands.down))
        return operands if is_ready else "the kernels need its weights on a GPU of compute capability 8.0 or later"

    def _operands_for(self, x: Any) -> ExpertWeights | None:
        if is_compiling() or is_transformed() or not (is_plain_float(x) and x.dtype in HALF_TYPES and x.numel()):
            return None
        if isinstance(operands := self._operands(), str) or x.device != operands.up.data.device:
            return None
        return None if is_swizzled(operands.up) and x.dtype is not torch.bfloat16 else operands


class PatchedFp8Experts(_PatchedPacked):
    _fastpatch_plan: int | None  # the activation of the usual gate

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        operands = self._operands_for(args[0]) if len(args) == 3 and not kwargs else None
        if operands is None or not plain.takes_tokens(args[0], args[1], args[2], operands):
            return super().forward(*args, **kwargs)
        gate = packed_experts.gate_of(self)
        return _run(operands, gate, plain.fused_gate(self, gate), *args)


class PatchedMxfp4Block(_PatchedPacked):
    """It stands for the router and the experts together."""

    def _operands(self) -> ExpertWeights | str:
        experts: Any = self.experts
        is_seen = is_watched(experts, counts_global_hooks=False) or has_foreign_forward(experts)
        return "its experts have a hook, or another forward" if is_seen else super()._operands()

    def forward(self, hidden_states: Tensor) -> Any:
        if (operands := self._operands_for(hidden_states)) is None:
            return (kernels.chosen_forward(self) or super().forward)(hidden_states)
        gate = packed_experts.gate_of(self)
        return packed_experts.run_mxfp4_block(self, functools.partial(_run, operands, gate, gate), hidden_states)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not packed_experts.is_packed(module):
        return None
    try:
        packed_experts.operands_of(module)
        if packed_experts.is_fp8(module):
            return findings.remember(module, _judge_fp8, findings)
        packed_experts.require_known_layouts(module)
        guards = guards_for(module)
    except (UnknownExperts, Unrecognised) as error:
        return Verdict(KIND, reason=str(error))
    settings = [*guards.settings, *(Setting(*pair) for pair in packed_experts.layout_settings(module))]
    return Verdict(KIND, PatchedMxfp4Block, guards=Guards(guards.members, guards.children, settings, guards.names))


def _judge_fp8(module: nn.Module, findings: Findings) -> Verdict:
    """With weights that are not quantised, their own loop shows what they compute, and needs no kernel."""
    try:
        code, guards = plain.probe_experts(module, findings, "eager", packed_experts.has_default_gate(module))
    except Unrecognised as error:
        return Verdict(KIND, reason=str(error))
    # Each load of such a model wraps the class's forward once more, so `runs_other_code` looks at that instead.
    members = [x for x in guards.members if (x.root, x.path[0]) != (stock_class(module), "forward")]
    guards = Guards(members, guards.children, guards.settings, guards.names, guards.tensors)
    return Verdict(KIND, PatchedFp8Experts, code, guards=guards)

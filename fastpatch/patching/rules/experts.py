"""Experts that run one of transformers' own functions. A gate other than the usual one keeps running as written."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import experts
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import HALF_TYPES, PLAIN_TENSORS, is_plain_float, is_transformed
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import activation
from fastpatch.patching.rules.mlp import KIND
from fastpatch.patching.swap import Patched

_ACTIVATION, _PROBE_WIDTH = "act_fn", 16


def has_kernel_at(x: Tensor) -> bool:
    """Whether the device of `x` has the grouped products. Anywhere else, stock's are faster than their reference."""
    return x.is_cuda and has_wgmma(x.get_device())


def _takes_weights(operands: ExpertWeights) -> bool:
    up, tensors = operands.up, [x for x in operands[:4] if isinstance(x, Tensor)]
    return (
        all(type(x) in PLAIN_TENSORS and (x.dtype, x.device) == (up.dtype, up.device) for x in tensors)
        and up.dtype in HALF_TYPES
        and has_kernel_at(up)
        and all(x.is_contiguous() and not any(size % 8 for size in x.shape[1:]) for x in tensors)
    )


def _takes_tokens(x: Tensor, index: Any, weights: Any, operands: ExpertWeights) -> bool:
    return (
        is_plain_float(weights)
        and type(index) is Tensor
        and (x.dim(), index.dim(), index.dtype) == (2, 2, torch.int64)
        and x.device == index.device == weights.device == operands.up.device
        and x.shape[1] == operands.up.shape[1 if operands.transposed else 2]
        and index.shape == weights.shape
        and index.shape[0] == x.shape[0]
        and index.numel() > 0
    )


class PatchedExperts(Patched):
    label = "FastExperts"
    _fastpatch_plan: int | None  # the activation of the usual gate

    def obstacle(self) -> str | None:
        if not experts.is_replaceable(self):
            return f"it runs on {experts.implementation_of(self)}, which is not one of transformers' own functions"
        if experts.has_other_steps(self):
            return "its experts are spread over several processes"
        if not _takes_weights(experts.operands_of(self)):
            return "outside a decode step, the kernel takes only plain half-precision weights on a Hopper GPU"
        return super().obstacle()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 3 and not kwargs and not is_compiling() and experts.is_replaceable(self)
        result = self._fastpatch_grouped(*args) if is_usual else None
        return super().forward(*args, **kwargs) if result is None else result

    def _fastpatch_grouped(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
        """None for a call that is left to stock."""
        if not (is_plain_float(x) and has_kernel_at(x)) or is_transformed():
            return None
        if super().obstacle() or experts.has_other_steps(self):
            return None
        operands, code = experts.operands_of(self), self._fastpatch_plan
        if not (_takes_weights(operands) and _takes_tokens(x, index, weights, operands)):
            return None
        is_fused = code is not None and is_unhooked(self.get_submodule(_ACTIVATION), is_verified=True)
        gate: Any = code if is_fused else experts.gate_of(self)
        if x.dtype is operands.up.dtype:
            return expert_block(x, index, weights, operands, gate)
        return expert_block(x.to(operands.up.dtype), index, weights, operands, gate).to(x.dtype)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    is_candidate = experts.treats_tokens_alone(module) and experts.has_stacked_weights(module)
    return findings.remember(module, _judge, findings) if is_candidate and not experts.has_other_steps(module) else None


def _judge(module: nn.Module, findings: Findings) -> Verdict:
    experts.register()
    child = module._modules.get(_ACTIVATION)
    found = activation.identify(child, findings) if child and experts.has_default_gate(module) else None
    code = found.activation.code if found else None
    twin, trace = stand_in(experts.miniature_of(module, _PROBE_WIDTH)), Trace()
    twin._modules.update({name: stand_in(child) for name, child in module.named_children()})
    operands = experts.operands_of(twin)
    x, index, weights = noise(9, _PROBE_WIDTH), torch.randint(len(operands.up), (9, 3)), noise(9, 3)
    try:
        with trace:
            stock = probe.run(twin, x, index, weights)
        ours = expert_block(x, index, weights, operands, experts.gate_of(twin) if code is None else code)
        if not probe.agree(ours, stock):
            raise Unrecognised("its experts compute something else than two products around a gate")
        guards = guards_for(
            module,
            [*trace, *(found.trace if found else ())],
            stepped_over=[_ACTIVATION] if found else (),
            followed=experts.IMPLEMENTATION_SETTINGS,
        )
    except Unrecognised as error:
        return Verdict(KIND, reason=str(error))
    return Verdict(KIND, PatchedExperts, code, guards=guards)

"""Experts that run one of transformers' own functions. A gate other than the usual one keeps running as written."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import experts
from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import HALF_TYPES, PLAIN_TENSORS, is_plain_float, is_transformed
from fastpatch.ops.core.library import has_tensor_cores, has_wgmma
from fastpatch.ops.core.operands import needs_gradient
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.ops.experts.weights import sizes_of
from fastpatch.ops.linear.weights import data_of
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import activation
from fastpatch.patching.rules.mlp import KIND
from fastpatch.patching.swap import Patched

_ACTIVATION, _PROBE_WIDTH = "act_fn", 16
_MOST_PORTABLE_SLOTS, _MOST_PORTABLE_PRODUCTS = 64, 2**30  # of an average expert: either may be exceeded, but not both


def has_kernel_at(x: Tensor) -> bool:
    """Whether the device of `x` has the grouped products. Anywhere else, stock's are faster than their reference."""
    return x.is_cuda and has_tensor_cores(x.get_device())


def _is_better_than_stock(operands: ExpertWeights, slots: int) -> bool:
    """The portable kernel gives the weights no gradients, and is for GPUs where stock would wait for the host.

    Stock then calls cuBLAS for each expert, which is faster once neither its launches nor its reads take the time.
    """
    up = operands.up
    if not up.is_cuda or has_wgmma(up.get_device()):
        return True
    if needs_gradient(*operands[:4]) or experts.groups_on_the_device(up):
        return False
    return slots <= up.shape[0] * max(_MOST_PORTABLE_SLOTS, _MOST_PORTABLE_PRODUCTS // (up.shape[1] * up.shape[2]))


def fused_gate(module: Any, gate: Any) -> Any:
    """The activation that a patch found, unless the module's own `gate` must run."""
    code = module._fastpatch_plan
    return code if code is not None and is_unhooked(module.get_submodule(_ACTIVATION), is_verified=True) else gate


def _takes_weights(operands: ExpertWeights) -> bool:
    up, tensors = operands.up, [x for x in operands[:4] if isinstance(x, Tensor)]
    return (
        all(type(x) in PLAIN_TENSORS and (x.dtype, x.device) == (up.dtype, up.device) for x in tensors)
        and up.dtype in HALF_TYPES
        and has_kernel_at(up)
        and all(x.is_contiguous() and not any(size % 8 for size in x.shape[1:]) for x in tensors)
    )


def takes_tokens(x: Tensor, index: Any, weights: Any, operands: ExpertWeights) -> bool:
    return (
        is_plain_float(weights)
        and type(index) is Tensor
        and (x.dim(), index.dim(), index.dtype) == (2, 2, torch.int64)
        and x.device == index.device == weights.device == data_of(operands.up).device
        and x.shape[1] == sizes_of(operands.up, operands.transposed)[1]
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
            return "outside a decode step, the kernel takes only plain half-precision weights on a GPU from 8.0 on"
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
        operands = experts.operands_of(self)
        if not (
            _takes_weights(operands)
            and takes_tokens(x, index, weights, operands)
            and _is_better_than_stock(operands, index.numel())
        ):
            return None
        gate = fused_gate(self, experts.gate_of(self))
        if x.dtype is operands.up.dtype:
            return expert_block(x, index, weights, operands, gate)
        return expert_block(x.to(operands.up.dtype), index, weights, operands, gate).to(x.dtype)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    is_candidate = experts.treats_tokens_alone(module) and experts.has_stacked_weights(module)
    return findings.remember(module, _judge, findings) if is_candidate and not experts.has_other_steps(module) else None


def _judge(module: nn.Module, findings: Findings) -> Verdict:
    experts.register()
    try:
        code, guards = probe_experts(module, findings, "grouped_mm", experts.has_default_gate(module))
    except Unrecognised as error:
        return Verdict(KIND, reason=str(error))
    return Verdict(KIND, PatchedExperts, code, guards=guards)


def probe_experts(
    module: nn.Module, findings: Findings, implementation: str, has_default_gate: bool
) -> tuple[int | None, Guards]:
    """Compares our block with a narrow stand-in on this function. Gives the usual gate's activation, and guards."""
    child = module._modules.get(_ACTIVATION)
    found = activation.identify(child, findings) if child and has_default_gate else None
    code = found.activation.code if found else None
    twin, trace = stand_in(experts.miniature_of(module, _PROBE_WIDTH, implementation)), Trace()
    twin._modules.update({name: stand_in(child) for name, child in module.named_children()})
    operands = experts.operands_of(twin)
    x, index, weights = noise(9, _PROBE_WIDTH), torch.randint(len(operands.up), (9, 3)), noise(9, 3)
    with trace:
        stock = probe.run(twin, x, index, weights)
    ours = expert_block(x, index, weights, operands, experts.gate_of(twin) if code is None else code)
    if not probe.agree(ours, stock):
        raise Unrecognised("its experts compute something else than two products around a gate")
    functions, stepped_over = [*trace, *(found.trace if found else ())], [_ACTIVATION] if found else []
    return code, guards_for(module, functions, stepped_over=stepped_over, followed=experts.IMPLEMENTATION_SETTINGS)

"""Activations that stock spells out in several steps, such as gelu_new. Also tells the MLP rule which is which."""

from typing import Any, NamedTuple

import torch
from torch import nn

from fastpatch.ops.activation.activations import ACTIVATIONS, GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.patching.deferred import is_plain
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.swap import Patched

_OPERATORS = probe.ARITHMETIC | {"gelu", "silu", "relu", "sigmoid", "tanh", "erf", "pow"}


class Activation(NamedTuple):
    code: int
    steps: int
    has_power: bool  # which CUDA autocast runs in fp32

    def takes(self, x: Any) -> bool:
        return is_plain(x) and not (self.has_power and x.is_cuda and torch.is_autocast_enabled("cuda"))


class PatchedActivation(Patched):
    label = "FastActivation"
    _fastpatch_plan: Activation

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fastpatch_plan
        if kwargs or len(args) != 1 or not is_plain(args[0]) or not args[0].is_contiguous():
            return super().forward(*args, **kwargs)
        return gated_activation(args[0] if plan.takes(args[0]) else args[0].float(), None, plan.code)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    found = identify(module, findings)
    return Verdict("activation", PatchedActivation, found) if found and found.steps > 1 else None


def identify(module: nn.Module, findings: Findings) -> Activation | None:
    if module._modules or module._parameters or module._buffers:
        return None
    return findings.remember(module, _identify)


def _identify(module: nn.Module) -> Activation | None:
    if len(probe.parameters_of(module)) != 1:
        return None
    magnitudes = torch.logspace(-3, 4, 240, dtype=torch.float32)
    x = torch.stack([magnitudes, -magnitudes]).view(2, 3, -1)
    try:
        with probe.OpLog() as log:
            outputs = [probe.run(probe.stand_in(module, training=training), x) for training in (False, True)]
        log.require_only(_OPERATORS)
        twin = probe.stand_in(module)
        if not all(getattr(probe.run(twin, x.to(dtype)), "dtype", None) is dtype for dtype in HALF_TYPES):
            return None
    except Unrecognised:
        return None
    for code in (SILU, GELU, GELU_TANH, RELU):
        expected = ACTIVATIONS[code](x)
        if all(out.shape == x.shape and torch.allclose(out, expected, 1e-5, 1e-6) for out in outputs):
            same_slope = torch.allclose(_slope(twin.forward, x), _slope(ACTIVATIONS[code], x), 1e-3, 1e-3)
            return Activation(code, len(log.names), "pow" in log.names) if same_slope else None
    return None


def _slope(function: Any, x: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        out = function(x)
        return torch.autograd.grad(out.sum(), x)[0] if out.requires_grad else torch.zeros_like(x)

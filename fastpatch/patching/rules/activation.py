"""Activations that stock spells out in several steps, such as gelu_new. Also tells the MLP rule which is which."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.activation.activations import ACTIVATIONS, GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import HALF_TYPES, is_plain_float
from fastpatch.ops.core.layout import has_rows_in_order
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import stand_in
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict, is_scripted
from fastpatch.patching.swap import Patched

_OPERATORS = probe.ARITHMETIC | {"gelu", "silu", "relu", "sigmoid", "tanh", "erf", "pow"}


class Activation(NamedTuple):
    code: int
    steps: int
    has_power: bool  # which CUDA autocast runs in fp32

    def takes(self, x: Any) -> bool:
        return is_plain_float(x) and not (self.has_power and x.is_cuda and torch.is_autocast_enabled("cuda"))


class Identified(NamedTuple):
    activation: Activation
    trace: Trace
    guards: Guards


class PatchedActivation(Patched):
    label = "FastActivation"
    _fastpatch_plan: Activation

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fastpatch_plan
        is_usual = not kwargs and len(args) == 1 and is_plain_float(args[0])
        if not (is_usual and has_rows_in_order(args[0])) or self.obstacle():
            return super().forward(*args, **kwargs)
        return gated_activation(args[0] if plan.takes(args[0]) else args[0].float(), None, plan.code)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    found = identify(module, findings)
    if not found or found.activation.steps == 1:
        return None
    return Verdict("activation", PatchedActivation, found.activation, guards=found.guards)


def identify(module: nn.Module, findings: Findings) -> Identified | None:
    """Which of our activations the module computes, if any."""
    if is_scripted(module) or module._modules or module._parameters or module._buffers:
        return None
    return findings.remember(module, _identify)


def _identify(module: nn.Module) -> Identified | None:
    if len(probe.parameters_of(module)) != 1:
        return None
    twin, trace = stand_in(module), Trace()
    try:
        activation = _matching(module, trace)
        require_settled(trace)
        probe.require_same_at_any_size(
            trace, lambda *sizes: twin.forward(torch.empty(*sizes, 2 * sizes[0], device="meta"))
        )
        return Identified(activation, trace, guards_for(module, trace))
    except Unrecognised:
        return None


def _matching(module: nn.Module, trace: Trace) -> Activation:
    magnitudes = torch.logspace(-3, 4, 240, dtype=torch.float32)
    x, twin = torch.stack([magnitudes, -magnitudes]).view(2, 3, -1), stand_in(module)
    twins, halves = [twin, stand_in(module, training=True)], [x.to(dtype) for dtype in HALF_TYPES]
    with probe.OpLog() as log, trace:
        outputs = [probe.run(each, x) for each in twins]
        steps = len(log.names)
        log.require_only(_OPERATORS)
        rounded = [probe.run(twin, half) for half in halves]
    log.require_only(_OPERATORS)
    for code in (SILU, GELU, GELU_TANH, RELU):
        function = ACTIVATIONS[code]
        if (
            all(_is_close(out, function(x), 1e-5, 1e-6) for out in outputs)
            and all(_is_close(out, function(half), 0.05, 0.05) for out, half in zip(rounded, halves, strict=True))
            and torch.allclose(_slope(twin.forward, x), _slope(function, x), 1e-3, 1e-3)
        ):
            return Activation(code, steps, "pow" in log.names)
    raise Unrecognised("it is none of the known activations")


def _is_close(out: object, expected: Tensor, relative: float, absolute: float) -> bool:
    is_like = isinstance(out, Tensor) and (out.shape, out.dtype) == (expected.shape, expected.dtype)
    return is_like and torch.allclose(out, expected, relative, absolute)  # type: ignore[arg-type]


def _slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        out = function(x)
        return torch.autograd.grad(out.sum(), x)[0] if out.requires_grad else torch.zeros_like(x)

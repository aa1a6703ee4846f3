"""A linear layer whose result goes straight to an activation, and nowhere else: an MLP without a gate."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, is_transformed
from fastpatch.ops.linear.activated_linear import activated_linear, kernel_limit
from fastpatch.patching.deferred import Deferred, Shield, call_with_tensors, is_plain, resolve
from fastpatch.patching.hooks import TWIN, is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.hazards import require_safe_to_defer
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, Twin, has_only_small_tensors, input_width, required_arguments
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import activation
from fastpatch.patching.small_calls import is_small_call
from fastpatch.patching.swap import Patched

FEWEST_ROWS = 17  # fewer are a decode step, whose linear layers have a kernel of their own
_MOST_WEIGHTS = 2**23  # the kernel needs them to stay in L2, and beside more the activation counts for little


class Pair(NamedTuple):
    linear: str
    activation: str
    code: int

    def shields(self, module: nn.Module) -> dict[str, Shield]:
        """For the two children, if nobody would notice them being stepped over."""
        linear: Any = module._modules.get(self.linear)
        function: Any = module._modules[self.activation]
        if type(linear) is not nn.Linear or not is_unhooked(linear) or not is_unhooked(function, is_verified=True):
            return {}
        return {self.linear: Shield(linear, _project), self.activation: Shield(function, self._activate)}

    def _activate(self, function: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], _Projected) and args[0]._value is None:
            args[0].require_unchanged()
            return activated_linear(*args[0].arguments, self.code)
        return call_with_tensors(function, *args, **kwargs)


class _Projected(Deferred):
    def __init__(self, linear: nn.Linear, x: Tensor) -> None:
        self._linear, self.arguments = linear, (x, linear.weight, linear.bias)
        self.wait_with(x)

    def compute(self) -> Tensor:
        self.require_unchanged()
        return self._linear(self.arguments[0])


def _takes(x: Any, weight: Any, bias: Any) -> bool:
    held = [weight] if bias is None else [weight, bias]
    if not is_plain(x) or any(type(t) not in PLAIN_TENSORS or (t.dtype, t.device) != (x.dtype, x.device) for t in held):
        return False
    kind = x.device.type
    return (
        weight.shape[1:] == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.numel() >= FEWEST_ROWS * x.shape[-1]
        and weight.numel() <= _MOST_WEIGHTS
        and weight.layout is x.layout is torch.strided
        and (kind == "cpu" or (kind == "cuda" and weight.is_contiguous() and not kernel_limit(x, weight, bias)))
        and not (torch.is_autocast_enabled(kind) or is_transformed())
    )


def _project(linear: nn.Linear, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        args = (x := resolve(args[0]),)
        operands = x, linear.weight, linear.bias
        # The backward pass needs what the kernel does not keep. A probe's twin is on the CPU, which has a reference.
        if _takes(*operands) and not (x.is_cuda and _needs_gradient(operands)):
            return _Projected(linear, x)
    return call_with_tensors(linear, *args, **kwargs)


def _needs_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _fused(forward: Any, pair: Pair, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return resolve(forward(Shield(module, **pair.shields(module)), *args, **kwargs))


class PatchedFeedForward(Patched):
    label = "FastMLP"
    _fastpatch_plan: Pair

    def obstacle(self) -> str | None:
        if changed := super().obstacle():
            return changed
        return None if self._fastpatch_plan.shields(self) else "its linear layer or activation is wrapped or has a hook"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing's first pass has no gradient, but must round as its second does.
        if self.training or is_small_call(args, kwargs) or is_compiling() or self._fastpatch_guards.broken(self):
            return super().forward(*args, **kwargs)
        return _fused(super().forward.__func__, self._fastpatch_plan, self, *args, **kwargs)  # type: ignore[attr-defined]


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if isinstance(module, nn.Sequential | nn.ModuleList) or modeling.is_model(module):
        return None
    if not (_candidates(module, findings) and has_only_small_tensors(module)) or len(probe.parameters_of(module)) != 1:
        return None
    return findings.remember(module, _judge, findings)


def _judge(module: nn.Module, findings: Findings) -> Verdict | None:
    if not (found := find_pair(module, findings, input_width(module))):
        return None
    pair, guards = found
    return Verdict("mlp", PatchedFeedForward, pair, steps_over=(pair.activation,), guards=guards)


def _candidates(module: nn.Module, findings: Findings) -> list[tuple[Pair, Trace]]:
    """Each linear child, with the module's one activation."""
    linears = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
    kinds = ((name, activation.identify(child, findings)) for name, child in module.named_children() if linears)
    found = [(name, kind) for name, kind in kinds if kind]
    if len(found) != 1:
        return []
    ((name, kind),) = found
    return [(Pair(linear, name, kind.activation.code), kind.trace) for linear in linears]


def find_pair(module: nn.Module, findings: Findings, width: int) -> tuple[Pair, Guards] | None:
    """The children that fuse, for an input of this width, and the guards of a patch that fuses them."""
    for pair, trace in _candidates(module, findings):
        with contextlib.suppress(Unrecognised):
            if not _fuses(module, pair, width):
                continue
            require_safe_to_defer(module)
            return pair, guards_for(module, trace, stepped_over=[pair.activation])
    return None


def _fuses(module: nn.Module, pair: Pair, width: int) -> bool:
    def make_child(path: str, child: Any) -> nn.Module | None:
        if path != pair.linear:
            return stand_in(child) if path == pair.activation else None
        narrow = nn.Linear(child.in_features, 16, dtype=torch.float32)  # the stubs after it take any width
        vars(narrow)[TWIN] = True
        return narrow

    twin, x, arguments = Twin(module, make_child), noise(BATCH, FEWEST_ROWS, width), required_arguments(module)
    twin.fit_stubs(x, arguments)
    fused = functools.partial(_fused, type(twin.root).forward, pair)
    return twin.stepped_over(fused, x, **arguments) == {pair.linear, pair.activation}

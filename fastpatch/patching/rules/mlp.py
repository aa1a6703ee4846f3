"""Gated MLPs: an activation whose result is at once multiplied by another tensor."""

import contextlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import PLAIN_TENSORS, is_transformed
from fastpatch.ops.linear.gated_projection import gated_projection
from fastpatch.patching.deferred import Deferred, Shield, call_with_tensors, is_like, resolve
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import has_branches
from fastpatch.patching.probing.hazards import require_safe_to_defer
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, LENGTH, Escaped, Twin, has_only_small_tensors, input_width
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import activation
from fastpatch.patching.small_calls import is_small_call
from fastpatch.patching.swap import Patched, stock_class

RECOMPUTING_DEVICES = ("cuda",)  # where making the product again costs little


class MlpPlan(NamedTuple):
    child: str
    activation: activation.Activation
    has_branches: bool  # in which a deferred result might be handed to any child
    output: str = ""  # the projection that is handed the product, if one is

    def defer(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self.activation.takes(args[0]):
            return module(*args, **kwargs)
        return _Activated(module, args[0], self.activation.code, bool(self.output))


class _Activated(Deferred):
    def __init__(self, module: nn.Module, gate: Tensor, code: int, is_projected: bool) -> None:
        self._module, self._gate, self._code, self._is_projected = module, gate, code, is_projected
        self.wait_with(gate)

    def compute(self) -> Tensor:
        self.require_unchanged()
        return self._module(self._gate)

    def fuse(self, operation: str, other: Any) -> Any:
        if operation == "mul" and self._value is None and is_like(other, self._gate):
            self.require_unchanged()
            waits = self._is_projected and torch.is_grad_enabled()
            return (_Product if waits else gated_activation)(self._gate, other, self._code)
        return None


class _Product(Deferred):
    def __init__(self, gate: Tensor, up: Tensor, code: int) -> None:
        self._gate, self._up, self._code = gate, up, code
        self.wait_with(gate, up)

    def compute(self) -> Tensor:
        self.require_unchanged()
        with torch.enable_grad():  # as when it was put off
            return gated_activation(self._gate, self._up, self._code)

    def projected(self, layer: Any) -> Tensor:
        """Gives `layer(product)`, without holding the product for the backward pass where that can be avoided."""
        gate, kind = self._gate, self._gate.device.type
        if kind in RECOMPUTING_DEVICES and type(layer) is nn.Linear and is_unhooked(layer) and not is_transformed():
            held = [x for x in (layer.weight, layer.bias) if x is not None]
            dtypes = [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else [x.dtype for x in held]
            is_usual = all(type(x) in PLAIN_TENSORS for x in held) and set(dtypes) == {gate.dtype}
            if is_usual and layer.weight.requires_grad and self._value is None:
                self.require_unchanged()
                return gated_projection(gate, self._up, layer.weight, layer.bias, self._code)
        return layer(self.value())


def _project(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and isinstance(args[0], _Product):
        return args[0].projected(layer)
    return call_with_tensors(layer, *args, **kwargs)


class PatchedMlp(Patched):
    label = "FastGatedMLP"
    _fastpatch_plan: MlpPlan

    def obstacle(self) -> str | None:
        if changed := super().obstacle():
            return changed
        child: Any = self._modules[self._fastpatch_plan.child]
        return None if is_unhooked(child, is_verified=True) else "its activation has a hook"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_small_call(args, kwargs) or is_compiling() or self.obstacle():
            return super().forward(*args, **kwargs)
        return _fused(super().forward.__func__, self._fastpatch_plan, self, *args, **kwargs)  # type: ignore[attr-defined]


def _fused(forward: Any, plan: MlpPlan, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    children = {**module._modules}
    if plan.has_branches:
        children = {name: Shield(child, call_with_tensors) for name, child in children.items() if child is not None}
    children[plan.child] = Shield(module._modules[plan.child], plan.defer)
    if plan.output in children and torch.is_grad_enabled():
        children[plan.output] = Shield(module._modules[plan.output], _project)
    return resolve(forward(Shield(module, **children), *args, **kwargs))


def _projections(module: nn.Module) -> list[str]:
    return [name for name, child in module.named_children() if hasattr(child, "out_features") or hasattr(child, "nf")]


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if (
        len(_projections(module)) < 2
        or isinstance(module, nn.Sequential | nn.ModuleList)
        or not has_only_small_tensors(module)
    ):
        return None
    return findings.remember(module, _judge, findings)


def _judge(module: nn.Module, findings: Findings) -> Verdict | None:
    found = {name: activation.identify(child, findings) for name, child in module.named_children()}
    activations = [(name, kind) for name, kind in found.items() if kind]
    if len(activations) != 1 or len(probe.parameters_of(module)) != 1:
        return None
    ((name, kind),) = activations
    code = getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    plan = MlpPlan(name, kind.activation, has_branches=code is None or has_branches(code))
    twin = Twin(module, lambda path, real: stand_in(real) if path == name else None)
    x = noise(BATCH, LENGTH, input_width(module))

    def stepped_over(plan: MlpPlan) -> set[str]:
        try:
            return twin.stepped_over(lambda root, x: _fused(type(root).forward, plan, root, x), x)
        except Escaped:
            return set()

    try:
        if name not in stepped_over(plan):
            return None  # It has no gate. A layer's program fuses such an activation with its linear layer.
        require_safe_to_defer(module)
        guards = guards_for(module, kind.trace, stepped_over=[name])
    except Unrecognised as error:
        return Verdict("mlp", reason=str(error))
    for output in reversed(_projections(module)):
        with contextlib.suppress(Unrecognised):
            if name in stepped_over(longer := plan._replace(output=output)):
                return Verdict("mlp", PatchedMlp, longer, steps_over=(name,), guards=guards)
    return Verdict("mlp", PatchedMlp, plan, steps_over=(name,), guards=guards)

"""Gated MLPs: an activation whose result is at once multiplied by another tensor. The projections run as they are."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.ops.gated_activation import gated_activation
from fastpatch.patching import probe
from fastpatch.patching.deferred import Deferred, is_cpu_step, is_like
from fastpatch.patching.hooks import is_bare
from fastpatch.patching.overlay import Overlay
from fastpatch.patching.rules import activation
from fastpatch.patching.swap import Patched
from fastpatch.patching.twin import BATCH, LENGTH, Escaped, Twin, has_only_small_tensors, input_width
from fastpatch.patching.verdict import Findings, Unrecognised, Verdict, settings


class MlpPlan(NamedTuple):
    child: str
    activation: activation.Activation
    # What the child was when it was verified.
    class_name: str
    settings: tuple[tuple[str, Any], ...]

    def defer(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self.activation.takes(args[0]):
            return module(*args, **kwargs)
        return _Activated(module, args[0], self.activation.code)


class _Activated(Deferred):
    def __init__(self, module: nn.Module, gate: Tensor, code: int) -> None:
        self._module, self._gate, self._code = module, gate, code

    def compute(self) -> Tensor:
        return self._module(self._gate)

    def fuse(self, operation: str, other: Any) -> Any:
        if operation == "mul" and self._value is None and is_like(other, self._gate):
            return gated_activation(self._gate, other, self._code)
        return None


class PatchedMlp(Patched):
    label = "FastGatedMLP"
    _fastpatch_plan: MlpPlan

    def obstacle(self) -> str | None:
        plan = self._fastpatch_plan
        child = self._modules.get(plan.child)
        if (
            child is None
            or type(child).__qualname__ != plan.class_name
            or not vars(child).items() >= set(plan.settings)
        ):
            return "its activation changed after patching; call patch_model again"
        return None if is_bare(child) else "its activation has a hook"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_cpu_step(args, kwargs) or self.obstacle():
            return super().forward(*args, **kwargs)
        return _fused(super().forward.__func__, self._fastpatch_plan, self, *args, **kwargs)  # type: ignore[attr-defined]


def _fused(forward: Any, plan: MlpPlan, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    children = module._modules
    return forward(
        Overlay(module, **{**children, plan.child: Overlay(children[plan.child], plan.defer)}), *args, **kwargs
    )


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    projections = [child for child in module.children() if hasattr(child, "out_features") or hasattr(child, "nf")]
    if len(projections) < 2 or isinstance(module, nn.Sequential | nn.ModuleList) or not has_only_small_tensors(module):
        return None
    return findings.remember(module, _judge, findings)


def _judge(module: nn.Module, findings: Findings) -> Verdict | None:
    found = {name: activation.identify(child, findings) for name, child in module.named_children()}
    activations = [(name, kind) for name, kind in found.items() if kind]
    if len(activations) != 1 or len(probe.parameters_of(module)) != 1:
        return None
    ((name, kind),) = activations
    child = module.get_submodule(name)
    plan = MlpPlan(name, kind, type(child).__qualname__, tuple(settings(child).items()))
    twin = Twin(module, lambda path, real: probe.stand_in(real) if path == name else None)
    width = input_width(module)
    try:
        skipped = twin.stepped_over(
            lambda root, x: _fused(type(root).forward, plan, root, x), probe.noise(BATCH, LENGTH, width)
        )
    except Escaped:
        skipped = set()
    except Unrecognised as error:
        return Verdict("mlp", reason=str(error))
    if name not in skipped:
        return Verdict("mlp", reason="it has no gate: its activation is not multiplied by another projection")
    return Verdict("mlp", PatchedMlp, plan, steps_over=(name,))

"""Layers in which a residual add comes just before or just after an RMS norm.

The layer's input goes in as a Stream, whose sums wait for the norm that reads them.
"""

import itertools
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.ops.norm.variants import add_then_normalize, normalize_then_add
from fastpatch.patching.deferred import (
    Deferred,
    Shield,
    call_with_tensors,
    is_cpu_step,
    is_like,
    is_plain,
    resolve,
)
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.hazards import require_safe_to_defer
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, LENGTH, Stub, Twin, has_only_small_tensors, required_arguments
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules.norm import DeferredNorm, fusable_norm, is_rms_verdict, norm_twin
from fastpatch.patching.swap import Patched

_MOST_SUBLAYERS = 4  # a longer list is a stack of layers, not the parts of one


class ResidualPlan(NamedTuple):
    norms: frozenset[str]  # paths
    added: frozenset[str] = frozenset()  # the norms whose result is added to the residual
    keyword: str = ""  # of the layer's input


class _Stream(Deferred):
    """The residual stream: a tensor, or the sum of two that has not been taken yet."""

    def __init__(self, base: Tensor, addend: Tensor | None = None) -> None:
        self.dtype, self.shape, self.device = base.dtype, base.shape, base.device
        if addend is None:
            self._value = base
        else:
            self.wait_with(addend, base)

    def _take_addends(self) -> tuple[Tensor, Tensor]:
        self.require_unchanged()
        (addend, base), self._operands = self._operands, ()
        return addend, base

    def compute(self) -> Tensor:
        addend, base = self._take_addends()
        return base + addend

    def fuse(self, operation: str, other: Any) -> Any:
        if isinstance(other, _AddedNorm):
            return other.fuse(operation, self)
        if operation == "add" and is_like(other, self.value()) and other.is_contiguous():
            return _Stream(self.value(), other)
        return None

    def normalized(self, norm: nn.Module) -> Tensor:
        if self._operands and (fusable := fusable_norm(norm, self._operands[0])):
            out, self._value = add_then_normalize(*self._take_addends(), *fusable)
            return out
        return norm(self.value())


class _AddedNorm(DeferredNorm):
    def fuse(self, operation: str, other: Any) -> Any:
        other = resolve(other)
        if operation == "add" and is_like(other, self.x) and other.is_contiguous() and (fusable := self.fusable()):
            return _Stream(normalize_then_add(self.x, other, *fusable))
        return None


def _call_after_add(norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and isinstance(args[0], _Stream):
        return args[0].normalized(norm)
    return call_with_tensors(norm, *args, **kwargs)


def _call_before_add(norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and is_plain(args[0]) and args[0].is_contiguous():
        return _AddedNorm(norm, args[0])
    return _call_after_add(norm, *args, **kwargs)


def _overlay(module: nn.Module, plan: ResidualPlan, prefix: str = "") -> Shield:
    children: dict[str, Any] = {}
    for name, child in module._modules.items():
        path = prefix + name
        if isinstance(child, nn.ModuleList):
            children[name] = [_sublayer(member, plan, f"{path}.{index}.") for index, member in enumerate(child)]
        elif child is not None:
            call = (
                _call_before_add if path in plan.added else _call_after_add if path in plan.norms else call_with_tensors
            )
            children[name] = Shield(child, call)
    return Shield(module, **children)


def _sublayer(module: nn.Module, plan: ResidualPlan, prefix: str) -> Shield:
    """Overlays a member of a list too, as in T5, where a sum made by one sublayer meets the norm of the next."""
    if (
        isinstance(module, Patched)
        or not any(path.startswith(prefix) for path in plan.norms)
        or not is_unhooked(module)
    ):
        return Shield(module, call_with_tensors)
    return Shield(
        module, lambda _, *args, **kwargs: type(module).forward(_overlay(module, plan, prefix), *args, **kwargs)
    )


def _fused(forward: Any, plan: ResidualPlan, module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return resolve(forward(_overlay(module, plan), _Stream(x), *args, **kwargs))


class PatchedLayer(Patched):
    label = "FastResidualLayer"
    _fastpatch_plan: ResidualPlan

    def obstacle(self) -> str | None:
        norms = (module for path, module in self.named_modules() if path in self._fastpatch_plan.norms)
        is_useful = any(isinstance(norm, Patched) and is_unhooked(norm) and not norm.obstacle() for norm in norms)
        return super().obstacle() or (None if is_useful else "its norms are stock or have hooks")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and (keyword := self._fastpatch_plan.keyword) in kwargs:
            args = (kwargs.pop(keyword),)
        if (
            is_compiling()
            or is_cpu_step(args, kwargs)
            or not args
            or not is_plain(args[0])
            or not args[0].is_contiguous()
            or self._fastpatch_guards.broken(self)
        ):
            return super().forward(*args, **kwargs)
        return _fused(super().forward.__func__, self._fastpatch_plan, self, *args, **kwargs)  # type: ignore[attr-defined]


def _reach(module: nn.Module) -> dict[str, nn.Module]:
    """The children, and those of the sublayers in a short list."""
    found = dict(module.named_children())
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child) <= _MOST_SUBLAYERS:
            for index, member in enumerate(child):
                if not modeling.is_layer(member):
                    found |= {f"{name}.{index}.{inner}": part for inner, part in member.named_children()}
    return found


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not module._modules or isinstance(module, nn.Sequential | nn.ModuleList) or modeling.is_model(module):
        return None
    if sum(is_rms_verdict(findings.verdicts.get(child)) for child in _reach(module).values()) < 2:
        return None
    verdict = findings.remember(module, _judge, findings) if has_only_small_tensors(module) else None
    # Other modules hold two norms too, such as an attention.
    return verdict if verdict and (verdict.mixin or modeling.is_layer(module)) else None


def _judge(module: nn.Module, findings: Findings) -> Verdict:
    reach = _reach(module)
    norms = frozenset(path for path, child in reach.items() if is_rms_verdict(findings.verdicts.get(child)))

    def make_child(path: str, child: nn.Module) -> nn.Module | None:
        if path in norms:
            return norm_twin(child, findings.verdicts[child])
        return stand_in(child) if any(inner.startswith(f"{path}.") for inner in reach) else None

    twin, arguments = Twin(module, make_child), required_arguments(module)
    widths = [len(weight) for path in sorted(norms) for weight in reach[path].parameters()]
    x = noise(BATCH, LENGTH, widths[0] if widths else 64)

    def stepped_over(added: frozenset[str]) -> frozenset[str]:
        def fused(root: nn.Module, x: Tensor, **kwargs: Any) -> Any:
            return _fused(type(root).forward, ResidualPlan(norms, added), root, x, **kwargs)

        return norms & twin.stepped_over(fused, x, **arguments)

    try:
        _fit_stubs(twin, x, arguments)
        after_add = stepped_over(frozenset())
        before_add = stepped_over(norms) - after_add if len(after_add) < len(norms) - 1 else frozenset()
        if before_add:
            stepped_over(before_add)
        sublayers = sorted({path.rpartition(".")[0] for path in norms} - {""})
        for path in ("", *sublayers) if after_add or before_add else ():
            require_safe_to_defer(module.get_submodule(path))
    except Unrecognised as error:
        return Verdict("residual", reason=str(error))
    if not after_add and not before_add:
        return Verdict("residual", reason="none of its norms stands next to a residual add")
    plan = ResidualPlan(norms, before_add, probe.parameters_of(module)[0].name)
    return Verdict("residual", PatchedLayer, plan, guards=guards_for(module))


def _fit_stubs(twin: Twin, x: Tensor, arguments: dict[str, None]) -> None:
    """Finds how many results the forward expects from each child that has children of its own."""
    stubs = [stub for stub in twin.root.modules() if isinstance(stub, Stub) and stub.real._modules][:_MOST_SUBLAYERS]
    failure = None
    for counts in itertools.product((2, 1, 3), repeat=len(stubs)):
        for stub, count in zip(stubs, counts, strict=True):
            stub.results = count
        try:
            probe.run(twin.root, x, **arguments)
            return
        except probe.ProbeFailed as error:
            failure = error
    assert failure
    raise failure

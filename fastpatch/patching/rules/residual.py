"""Layers in which a residual add comes just before a norm, or just after an RMS norm.

The layer's residual input goes in as a Stream, whose sums wait for the norm that reads them.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.ops.norm.variants import add_then_normalize, normalize_sum, normalize_then_add
from fastpatch.patching.deferred import Deferred, Shield, call_with_tensors, is_like, is_plain, resolve
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.hazards import require_safe_to_defer
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, LENGTH, Twin, has_only_small_tensors, required_arguments
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules.norm import (
    DeferredNorm,
    fusable_layer_norm,
    fusable_norm,
    is_layer_norm_verdict,
    is_rms_verdict,
    norm_twin,
)
from fastpatch.patching.small_calls import is_small_call
from fastpatch.patching.swap import Patched

_MOST_SUBLAYERS = 4  # a longer list is a stack of layers, not the parts of one
_SHORTEST_TEXT = 16  # before a layer norm, a decode step's add does better in the linear layer that it follows
_NO_ADD = "none of its norms stands next to a residual add"


class ResidualPlan(NamedTuple):
    norms: frozenset[str]  # paths
    added: frozenset[str] = frozenset()  # the norms whose result is added to the residual
    keyword: str = ""  # of the layer's residual input
    position: int = 0  # and its place among the arguments
    is_post_norm: bool = False  # the norms' results are the stream, and no one else reads the sums
    has_layer_norms: bool = False

    def takes(self, x: Tensor) -> bool:
        """After a convolution, as in Whisper, stock's stream stays transposed, and each layer norm copies it."""
        return x.dim() != 3 or x.shape[1] >= _SHORTEST_TEXT if self.has_layer_norms else x.is_contiguous()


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

    def normalized(self, norm: nn.Module, is_read_again: bool = True) -> Tensor:
        """A sum that is not expected to be read again is not written, and stays put off."""
        x = self._operands[0] if self._operands else None
        if x is None or not (fusable := fusable_norm(norm, x) or fusable_layer_norm(norm, x)):
            return norm(self.value())
        if is_read_again:
            out, self._value = add_then_normalize(*self._take_addends(), *fusable)
            return out
        self.require_unchanged()
        return normalize_sum(x, self._operands[1], *fusable)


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


def _call_on_stream(norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not isinstance(args[0], _Stream):
        return call_with_tensors(norm, *args, **kwargs)
    out = args[0].normalized(norm, is_read_again=False)
    return _Stream(out) if is_plain(out) and out.is_contiguous() else out


def _call_before_add(norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and is_plain(args[0]) and args[0].is_contiguous():
        return _AddedNorm(norm, args[0])
    return _call_after_add(norm, *args, **kwargs)


def _overlay(module: nn.Module, plan: ResidualPlan, prefix: str = "") -> Shield:
    children: dict[str, Any] = {}
    after_add = _call_on_stream if plan.is_post_norm else _call_after_add
    for name, child in module._modules.items():
        path = prefix + name
        if isinstance(child, nn.ModuleList):
            children[name] = [_sublayer(member, plan, f"{path}.{index}.") for index, member in enumerate(child)]
        elif child is not None:
            call = _call_before_add if path in plan.added else after_add if path in plan.norms else call_with_tensors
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


def _fused(forward: Any, plan: ResidualPlan, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (at := plan.position) < len(args):
        args = *args[:at], _Stream(args[at]), *args[at + 1 :]
    else:
        kwargs[plan.keyword] = _Stream(kwargs[plan.keyword])
    return resolve(forward(_overlay(module, plan), *args, **kwargs))


class PatchedLayer(Patched):
    label = "FastResidualLayer"
    _fastpatch_plan: ResidualPlan

    def obstacle(self) -> str | None:
        norms = (module for path, module in self.named_modules() if path in self._fastpatch_plan.norms)
        is_useful = any(isinstance(norm, Patched) and is_unhooked(norm) and not norm.obstacle() for norm in norms)
        return super().obstacle() or (None if is_useful else "its norms are stock or have hooks")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fastpatch_plan
        # The stream has the model's width. A first argument may be an MLP's, which is four times as wide.
        if is_small_call(args[plan.position :], kwargs) or is_compiling():
            return super().forward(*args, **kwargs)
        if not args and not plan.position and plan.keyword in kwargs:
            args = (kwargs.pop(plan.keyword),)
        x: Any = args[plan.position] if plan.position < len(args) else kwargs.get(plan.keyword)
        if not (is_plain(x) and plan.takes(x)) or self._fastpatch_guards.broken(self):
            return super().forward(*args, **kwargs)
        return _fused(super().forward.__func__, plan, self, *args, **kwargs)  # type: ignore[attr-defined]


def _reach(module: nn.Module) -> dict[str, nn.Module]:
    """The children, and those of the sublayers in a short list."""
    found = dict(module.named_children())
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child) <= _MOST_SUBLAYERS:
            for index, member in enumerate(child):
                if not modeling.is_layer(member):
                    found |= {f"{name}.{index}.{inner}": part for inner, part in member.named_children()}
    return found


def _norms(module: nn.Module, findings: Findings, is_kind: Callable[[Verdict | None], bool]) -> frozenset[str]:
    return frozenset(path for path, child in _reach(module).items() if is_kind(findings.verdicts.get(child)))


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not module._modules or isinstance(module, nn.Sequential | nn.ModuleList) or modeling.is_model(module):
        return None
    if len(_norms(module, findings, is_rms_verdict)) > 1:
        judge = _judge_rms_norms
    elif _norms(module, findings, is_layer_norm_verdict):
        judge = _judge_layer_norms
    else:
        return None
    verdict = findings.remember(module, judge, findings) if has_only_small_tensors(module) else None
    # Other modules hold norms too, such as an attention.
    return verdict if verdict and (verdict.mixin or modeling.is_layer(module)) else None


class _Trial:
    """Tries plans on a twin of the module, whose residual input is the argument at `position`."""

    def __init__(self, module: nn.Module, findings: Findings, norms: frozenset[str], position: int = 0) -> None:
        reach, parameters = _reach(module), probe.parameters_of(module)
        if position >= len(parameters):
            raise Unrecognised(_NO_ADD)

        def make_child(path: str, child: nn.Module) -> nn.Module | None:
            if path in norms:
                return norm_twin(child, findings.verdicts[child])
            return stand_in(child) if any(inner.startswith(f"{path}.") for inner in reach) else None

        widths = [len(weight) for path in sorted(norms) for weight in reach[path].parameters()]
        self.plan = ResidualPlan(norms, keyword=parameters[position].name, position=position)
        self._module, self._twin = module, Twin(module, make_child)
        self._x = noise(BATCH, LENGTH, widths[0] if widths else 64)
        self._arguments: dict[str, Any] = dict(required_arguments(module))
        if position:
            self._arguments[self.plan.keyword] = noise(*self._x.shape)
        self._twin.fit_stubs(self._x, self._arguments)

    def _forward(self, plan: ResidualPlan) -> Callable[..., Any]:
        return functools.partial(_fused, type(self._twin.root).forward, plan)

    def stepped_over(self, plan: ResidualPlan) -> frozenset[str]:
        """The norms that fuse. Raises unless the results are stock's."""
        return plan.norms & self._twin.stepped_over(self._forward(plan), self._x, **self._arguments)

    def adds(self, plan: ResidualPlan) -> int:
        with probe.OpLog() as log:
            probe.run(self._twin.root, self._x, through=self._forward(plan), **self._arguments)
        return sum(step[0] == "add" for step in log.steps)

    def verdict(self, plan: ResidualPlan) -> Verdict:
        for path in sorted({"", *(path.rpartition(".")[0] for path in plan.norms)}):
            require_safe_to_defer(self._module.get_submodule(path))
        return Verdict("residual", PatchedLayer, plan, guards=guards_for(self._module))


def _judge_rms_norms(module: nn.Module, findings: Findings) -> Verdict:
    norms = _norms(module, findings, is_rms_verdict)
    try:
        trial = _Trial(module, findings, norms)
        after_add, plan = trial.stepped_over(trial.plan), trial.plan
        if len(after_add) < len(norms) - 1:
            plan = plan._replace(added=trial.stepped_over(plan._replace(added=norms)) - after_add)
        if plan.added:
            trial.stepped_over(plan)
        return trial.verdict(plan) if after_add or plan.added else Verdict("residual", reason=_NO_ADD)
    except Unrecognised as error:
        return Verdict("residual", reason=str(error))


def _judge_layer_norms(module: nn.Module, findings: Findings) -> Verdict:
    """The residual is a layer's first argument, or the second of two, as in the modules that end BERT's sublayers."""
    norms, reasons = _norms(module, findings, is_layer_norm_verdict), []
    takes_two = len(probe.parameters_of(module)) == 2 and required_arguments(module)
    for position in range(2 if takes_two else 1):
        try:
            trial = _Trial(module, findings, norms, position)
            plan = trial.plan._replace(has_layer_norms=True)
            if not trial.stepped_over(plan):
                raise Unrecognised(_NO_ADD)
            with contextlib.suppress(Unrecognised):
                post_norm = plan._replace(is_post_norm=True)
                if trial.adds(post_norm) <= trial.adds(plan) and trial.stepped_over(post_norm):
                    plan = post_norm
            return trial.verdict(plan)
        except Unrecognised as error:
            reasons.append(str(error))
    return Verdict("residual", reason=reasons[0])

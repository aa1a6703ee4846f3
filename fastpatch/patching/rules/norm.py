"""RMS norms and layer norms of one tensor."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastpatch.modules.norm import FastLayerNorm, FastRMSNorm, FastT5LayerNorm, tensor_of
from fastpatch.ops.norm.norm_kernel import TO_INPUT, TO_WEIGHT, UNROUNDED
from fastpatch.ops.norm.variants import Recipe, normalize, torch_like_layer_norm
from fastpatch.patching.cpu_steps import is_cpu_step
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.norm_probe import DtypePairs, NormProbe, dtype_pairs, is_plain_mode, looks_like_a_norm
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.swap import Patched, stock_class


class NormPlan(NamedTuple):
    recipe: Recipe
    weight: str | None
    bias: str | None
    pairs: DtypePairs = frozenset()  # the (input, weight) dtypes that were verified
    keyword: str = ""
    width: int | None = None  # set where stock insists on one without having a weight
    calls_torch_norm: bool = False  # then the output is contiguous, and autocast has a say in its dtype


class PatchedNorm(Patched):
    _fastpatch_plan: NormPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fastpatch_plan
        x: Any = kwargs.get(plan.keyword) if kwargs else args[0] if args else None
        weight = plan.weight and tensor_of(self, plan.weight)
        if len(args) + len(kwargs) != 1 or not self.takes(x, weight) or (x.is_cpu and is_cpu_step(args, kwargs)):
            return super().forward(*args, **kwargs)
        return self.compute(x, weight, plan.bias and tensor_of(self, plan.bias))

    def takes(self, x: object, weight: Any) -> bool:
        """Whether this call is of a kind that was verified."""
        plan = self._fastpatch_plan
        return (
            isinstance(x, Tensor)
            and not self._fastpatch_guards.broken(self)
            and (x.dtype, None if weight is None else weight.dtype) in plan.pairs
            and not x.is_nested
            and (plan.width is None or x.shape[-1] == plan.width)
            and (not plan.calls_torch_norm or is_plain_mode(x))
        )

    def compute(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        out = normalize(x, weight, bias, self._fastpatch_plan.recipe)
        return out.contiguous() if self._fastpatch_plan.calls_torch_norm else out


@FastRMSNorm.register
class PatchedRMSNorm(PatchedNorm):
    label = "FastRMSNorm"


@FastT5LayerNorm.register
class PatchedT5LayerNorm(PatchedNorm):
    label = "FastT5LayerNorm"


@FastLayerNorm.register
class PatchedLayerNorm(PatchedNorm):
    label = "FastLayerNorm"


class PatchedTorchLayerNorm(PatchedLayerNorm):
    """nn.LayerNorm's own forward, whose rule under autocast is known."""

    def compute(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return torch_like_layer_norm(x, weight, bias, self._fastpatch_plan.recipe.eps)


def is_norm_verdict(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.mixin is not None and issubclass(verdict.mixin, PatchedNorm)


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if type(module).__name__.endswith("RMSNorm") and module._modules and not looks_like_a_norm(module):
        return Verdict("rms_norm", reason="it is made of other modules, which are judged one by one")
    if not looks_like_a_norm(module) or len(probe.parameters_of(module)) != 1:
        return None
    if issubclass(stock_class(module), FastLayerNorm | FastRMSNorm | FastT5LayerNorm):
        return None
    return findings.remember(module, _judge)


class _SpotsTorchNorm(TorchFunctionMode):
    """Sees calls of torch's own norms, which on the CPU decompose before an OpLog can."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "") in ("rms_norm", "layer_norm")
        return func(*args, **(kwargs or {}))


def _compute(plan: NormPlan, module: nn.Module, x: Tensor) -> Tensor:
    weight, bias = (getattr(module, name) if name else None for name in (plan.weight, plan.bias))
    return normalize(x, weight, bias, plan.recipe)


def _judge(module: nn.Module) -> Verdict:
    is_torch_layer_norm = stock_class(module).forward is nn.LayerNorm.forward
    try:
        record = NormProbe(module, gated=False)
        choices = itertools.product(record.weights_and_biases(), (False, True), (0.0, 1.0), record.epsilons())
        proposals = (
            NormPlan(Recipe(eps, offset, center=center), weight, bias)
            for (weight, bias), center, offset, eps in choices
            if center or not bias
        )
        plan = record.fitting(proposals, _compute)
        roundings = (plan.recipe._replace(rounding=rounding) for rounding in (UNROUNDED, TO_INPUT, TO_WEIGHT))
        plan, cases = record.best_in_half_types([plan._replace(recipe=recipe) for recipe in roundings], _compute)
        with _SpotsTorchNorm() as spotter:
            probe.run(cases[0].twin, *cases[0].inputs)
        guards = record.guards(needs_plain_mode=spotter.seen and not is_torch_layer_norm)
    except Unrecognised as error:
        centred = isinstance(module, nn.LayerNorm) or isinstance(getattr(module, "bias", None), Tensor)
        return Verdict("layer_norm" if centred else "rms_norm", reason=str(error))

    plan = plan._replace(
        pairs=dtype_pairs(cases, plan.weight),
        keyword=probe.parameters_of(module)[0].name,
        width=record.widths[0] if not plan.weight and len(record.widths) == 1 else None,
        calls_torch_norm=spotter.seen and not is_torch_layer_norm,
    )
    if plan.recipe.center:
        mixin: type[Patched] = PatchedTorchLayerNorm if is_torch_layer_norm else PatchedLayerNorm
    else:
        mixin = PatchedT5LayerNorm if plan.recipe.rounding == TO_WEIGHT else PatchedRMSNorm
    return Verdict("layer_norm" if plan.recipe.center else "rms_norm", mixin, plan, guards=guards)

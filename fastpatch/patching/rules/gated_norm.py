"""RMS norms that also take a gate, as in Mamba 2 and the gated delta networks."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastpatch.modules.norm import tensor_of
from fastpatch.ops.activation.activations import SIGMOID, SILU
from fastpatch.ops.norm.norm_kernel import GATE_AFTER, GATE_BEFORE, TO_INPUT, UNROUNDED
from fastpatch.ops.norm.variants import Recipe, check_operands, gated_normalize, output_dtype
from fastpatch.patching.hooks import is_unhooked
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.norm_probe import DtypePairs, NormProbe, dtype_pairs, looks_like_a_norm
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict, settings
from fastpatch.patching.swap import Patched, stock_class


class GatedNormPlan(NamedTuple):
    recipe: Recipe
    weight: str | None
    fusion: int
    activation: int
    keeps_dtype: bool = True
    pairs: DtypePairs = frozenset()
    keywords: tuple[str, ...] = ()
    groups: int = 1  # of features, each normalised by itself


class PatchedGatedNorm(Patched):
    label = "FastGatedRMSNorm"
    _fastpatch_plan: GatedNormPlan

    def obstacle(self) -> str | None:
        is_free = all(is_unhooked(child, is_verified=True) for child in self.children())
        return super().obstacle() or (None if is_free else "its activation has a hook")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fastpatch_plan
        given = dict(zip(plan.keywords, args, strict=False), **kwargs)
        x, gate = map(given.get, plan.keywords)
        weight = plan.weight and tensor_of(self, plan.weight)
        if (
            len(args) + len(kwargs) != 2
            or not (isinstance(x, Tensor) and isinstance(gate, Tensor))
            or (x.dtype, getattr(weight, "dtype", None)) not in plan.pairs
            or (gate.shape, gate.device) != (x.shape, x.device)
            or self.obstacle()
        ):
            return super().forward(*args, **kwargs)
        if gate.dtype != x.dtype and (gate.dtype, getattr(weight, "dtype", None)) not in plan.pairs:
            return super().forward(*args, **kwargs)
        check_operands(x, weight, None)
        return _compute(plan, self, x, gate)


def _compute(plan: GatedNormPlan, module: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
    weight = tensor_of(module, plan.weight) if plan.weight else None
    dtype = x.dtype if plan.keeps_dtype else output_dtype(x.dtype, weight, TO_INPUT)
    normed_dtype = x.dtype
    if gate.dtype != x.dtype:  # Mamba 2's scan gives fp32 beside a half gate; the kernel takes one dtype
        x, gate = x.float(), gate.float()
    if plan.groups == 1 or weight is None:
        return gated_normalize(x, gate, weight, dtype, plan.recipe, plan.fusion, plan.activation)
    x, gate = (t.unflatten(-1, (plan.groups, -1)) for t in (x, gate))
    normed = gated_normalize(x, gate, None, normed_dtype, plan.recipe, plan.fusion, plan.activation)
    return (weight * normed.flatten(-2)).to(dtype)


def _grouped(module: nn.Module, plan: GatedNormPlan, width: int) -> Iterator[GatedNormPlan]:
    """The plan, then its forms for each setting that could be the size of a group."""
    yield plan
    if plan.weight and plan.fusion == GATE_BEFORE and not plan.recipe.offset:
        sizes = {x for x in settings(module).values() if type(x) is int and 1 < x < width and width % x == 0}
        yield from (plan._replace(groups=width // size) for size in sorted(sizes))


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not looks_like_a_norm(module) or stock_class(module).forward is nn.Module.forward:
        return None
    return findings.remember(module, _judge) if len(probe.parameters_of(module)) > 1 else None


def _judge(module: nn.Module) -> Verdict:
    keywords = tuple(parameter.name for parameter in probe.parameters_of(module))
    try:
        if len(keywords) != 2:
            raise Unrecognised("it takes more than an input and a gate")
        record = NormProbe(module, gated=True)
        weights = [weight for weight, bias in record.weights_and_biases() if not bias]
        choices = itertools.product(weights, (GATE_BEFORE, GATE_AFTER), (SILU, SIGMOID), (0.0, 1.0), record.epsilons())
        proposals = (GatedNormPlan(Recipe(eps, offset), *rest) for *rest, offset, eps in choices)  # type: ignore
        plan = record.fitting((x for plan in proposals for x in _grouped(module, plan, record.widths[0])), _compute)
        variants = [
            plan._replace(recipe=plan.recipe._replace(rounding=rounding), keeps_dtype=keeps_dtype)
            for rounding, keeps_dtype in itertools.product((UNROUNDED, TO_INPUT), (True, False))
        ]
        plan, cases = record.best_in_half_types(variants, _compute)
        guards = record.guards()
    except Unrecognised as error:
        return Verdict("rms_norm", reason=str(error))
    plan = plan._replace(pairs=dtype_pairs(cases, plan.weight), keywords=keywords)
    return Verdict("rms_norm", PatchedGatedNorm, plan, guards=guards)

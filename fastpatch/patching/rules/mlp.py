"""An MLP: linear layers around one activation. It runs as a program of its own if the layer around it has none."""

from typing import Any

from torch import nn

from fastpatch.compat import kernels
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import activation
from fastpatch.patching.rules.layer import LISTS
from fastpatch.patching.swap import Patched

KIND = "mlp"
_FEWEST_EXPERTS = 4


class PatchedMlp(Patched):
    label = "FastMLP"
    _fastpatch_has_programs = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


class ActivationOfMlp(Patched):
    """It keeps a hub kernel off the activation, as no fusion could take that in. The report lists only its MLP."""

    def _get_name(self) -> str:
        return type(self).__name__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


def _is_projection(module: nn.Module) -> bool:
    return hasattr(module, "out_features") or hasattr(module, "nf")


def _has_projections(module: nn.Module) -> bool:
    return sum(map(_is_projection, module.children())) > 1


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not isinstance(module, LISTS):
        return _examine_one(module, findings)
    # Each call of an expert has another number of rows, at which a program would take longer than the code as written.
    if len(experts := list(filter(_has_projections, module.children()))) >= _FEWEST_EXPERTS:
        for expert in experts:
            if expert not in findings.verdicts and _examine_one(expert, findings):
                findings.verdicts[expert] = Verdict(KIND, reason="it is one of a list of experts")
    return None


def _examine_one(module: nn.Module, findings: Findings) -> Verdict | None:
    verdict = findings.remember(module, _judge, findings) if _has_projections(module) else None
    for child in filter(kernels.is_replaceable, module.children()) if verdict and verdict.mixin else ():
        if found := activation.identify(child, findings):
            findings.verdicts.setdefault(child, Verdict(KIND, ActivationOfMlp, guards=found.guards))
    return verdict


def _judge(module: nn.Module, findings: Findings) -> Verdict | None:
    found = [(name, kind) for name, child in module.named_children() if (kind := activation.identify(child, findings))]
    if len(found) != 1 or len(probe.parameters_of(module)) != 1:
        return None
    ((name, kind),) = found
    try:
        return Verdict(KIND, PatchedMlp, guards=guards_for(module, kind.trace, stepped_over=[name]))
    except Unrecognised as error:
        return Verdict(KIND, reason=str(error))

"""A layer of a stack. It runs as a program, in which its residual adds join the norms or linear layers beside them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fastpatch.compat import modeling
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.verdict import Findings, Verdict, is_scripted
from fastpatch.patching.rules import attention
from fastpatch.patching.rules.norm import is_norm_verdict
from fastpatch.patching.swap import Patched

KIND = "residual"
LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_TORCH_NORMS = nn.LayerNorm, nn.RMSNorm, nn.GroupNorm  # A program fuses these even if they have no patch.


class PatchedLayer(Patched):
    label = "FastResidualLayer"
    _fastpatch_has_programs = True
    _fastpatch_plan: bool  # whether all layers of its stack have attention, and so a mask that hides padding

    @property
    def _fastpatch_may_skip_padding(self) -> bool:
        return self._fastpatch_plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


def _has_a_norm(module: nn.Module, findings: Findings) -> bool:
    """Of its own, or in a sublayer. A model inside it is no sublayer."""
    parts = (part for child in module.children() if not modeling.is_model(child) for part in (child, *child.children()))
    return any(isinstance(part, _TORCH_NORMS) or is_norm_verdict(findings.verdicts.get(part)) for part in parts)


def _is_a_stage(module: nn.Module, findings: Findings) -> bool:
    """Whether it repeats a block itself. Those blocks then share one short trace."""
    for members in (x for x in module.children() if isinstance(x, LISTS)):
        blocks = [type(x) for x in members.children() if not isinstance(x, LISTS) and _has_a_norm(x, findings)]
        if len(set(blocks)) < len(blocks):
            return True
    return False


def _layers_in(module: nn.Module, findings: Findings, *, is_in_a_layer: bool = False) -> Iterator[nn.Module]:
    """Those that transformers marks as layers. Outside them, any member of a list that has a norm, and is no stage."""
    for child in module.children():
        is_member = isinstance(module, LISTS) and not (isinstance(child, LISTS) or is_in_a_layer)
        is_block = is_member and _has_a_norm(child, findings) and not _is_a_stage(child, findings)
        is_layer = is_block or modeling.is_layer(child)
        if is_layer and not (modeling.is_model(child) or is_scripted(child)):
            yield child
        yield from _layers_in(child, findings, is_in_a_layer=is_in_a_layer or is_layer)


def _in_stacks_of_attention(model: nn.Module, findings: Findings) -> set[nn.Module]:
    """Elsewhere a convolution or a recurrence may read what the layer before has left at a pad position."""
    attentions = {module for module, verdict in findings.verdicts.items() if verdict.kind == attention.KIND}
    stacks = (list(module.children()) for module in model.modules() if isinstance(module, LISTS))
    return {x for stack in stacks if not any(attentions.isdisjoint(x.modules()) for x in stack) for x in stack}


def add_to(findings: Findings, model: nn.Module) -> None:
    """Gives the patch to each layer that no other rule has patched. The model itself may be one."""
    layers = list(_layers_in(model, findings))
    is_lone_layer = modeling.is_layer(model) or (not layers and _has_a_norm(model, findings))
    may_skip_padding = _in_stacks_of_attention(model, findings)
    for layer in [model] if is_lone_layer and not (modeling.is_model(model) or isinstance(model, LISTS)) else layers:
        if findings.verdicts.get(layer, Verdict(KIND)).mixin is None:
            guards = findings.remember(layer, guards_for)
            findings.verdicts[layer] = Verdict(KIND, PatchedLayer, layer in may_skip_padding, guards=guards)

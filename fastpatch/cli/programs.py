"""Traces the layers of a model whose weights have not been loaded, for `inspect --program`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.cli import capacity, inputs, mistakes
from fastpatch.patching.programs.entry import histories
from fastpatch.patching.programs.watchers import ProgramUse, programs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROWS, _TOKENS = 2, 24  # Fewer of either would take the branches of a single row, or of a decode step.
_SPREAD = 0.02  # of the random weights, at which no value overflows


class Listing(NamedTuple):
    layers: list[str]
    program: str | None
    reason: str | None  # why they have none


def _fill_at_random(model: nn.Module, device: torch.device) -> None:
    """All weights of a dtype are views of one tensor, so a model of any size takes the memory of its largest."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    empty = [x for table in tables for x in table.values() if x is not None and x.is_meta]
    sources: dict[torch.dtype, Tensor] = {}
    for dtype in {x.dtype for x in empty}:
        count, is_byte = max(x.numel() for x in empty if x.dtype is dtype), dtype.itemsize == 1
        source = torch.zeros(count, dtype=torch.uint8 if is_byte else dtype, device=device)
        sources[dtype] = source.normal_(std=_SPREAD) if source.is_floating_point() else source.view(dtype)
    for table in tables:
        for name, x in table.items():
            if x is not None:
                filled = sources[x.dtype][: x.numel()].view(x.shape) if x.is_meta else x.to(device)
                table[name] = nn.Parameter(filled, False) if isinstance(x, nn.Parameter) else filled  # type: ignore[assignment]


def listings(model: PreTrainedModel, device: torch.device) -> list[Listing]:
    """One for each kind of layer, from one forward. `model` is patched, and on the meta device."""
    _fill_at_random(model, device)
    if capacity.runs_on_text_alone(model):
        example = inputs.of_tokens(inputs.random_tokens(capacity.vocabulary(model), _ROWS, _TOKENS))
    else:
        example = inputs.of_noise(model)
    with torch.no_grad(), programs(ProgramUse.ANYWHERE), mistakes.of_stock():
        model(**inputs.placed(inputs.for_forward(example.inputs, model), model))
    names: dict[tuple[str | None, str | None], list[str]] = {}
    for name, module in model.named_modules():
        if (history := histories.get(module)) and history.states:
            found = [] if history.reason else [x for same in history.states[0].kind.programs.values() for x in same]
            reason = history.reason
            names.setdefault(("\n\n".join(map(str, found)) or None, reason), []).append(name)
    return [Listing(layers, *key) for key, layers in names.items()]


def as_text(found: list[Listing]) -> str:
    parts = []
    for layers, program, reason in found:
        title = layers[0] + f" and {len(layers) - 1} more" * (len(layers) > 1)
        parts.append(f"{title}:\n{program}" if program else f"{title}: no program, as the layer {reason}")
    return "\n\n".join(parts) or "no patched layer ran"

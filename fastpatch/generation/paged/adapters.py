"""LoRA as data of a step on pages: which adapter each row has, and the seeds of the adapters' dropout.

The step is recorded on a twin whose LoRA layers call our op. The seeds are zero in the checks, so nothing drops out.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import lora, modeling
from fastpatch.compat.generation import Model
from fastpatch.compat.twins import twin_of
from fastpatch.generation.loops.transfer import upload
from fastpatch.generation.named_adapters import Twin
from fastpatch.generation.paged.rows import Row
from fastpatch.graphs import closeness
from fastpatch.graphs.failures import NotReplayable
from fastpatch.graphs.recording import random_draws
from fastpatch.ops.dropout.masks import levels_of
from fastpatch.ops.linear.row_adapters import RowAdapter, adapt

_PROBED_ROWS = 8


def live_dropouts(model: nn.Module) -> set[nn.Module]:
    """Those of its LoRA layers."""
    return {x for layer in model.modules() for x in lora.dropouts_of(layer) if modeling.may_draw(x)}


def _forward(base: nn.Module, adapters: tuple[RowAdapter, ...], choices: Tensor | None, x: Tensor) -> Tensor:
    result = base(x)
    y, rows = result.reshape(-1, result.shape[-1]), x.reshape(-1, x.shape[-1])
    if choices is not None and len(rows) != len(x):
        raise NotReplayable("a LoRA layer gets more than one token of each row")
    for adapter in adapters:
        y = adapt(y, rows, None if choices is None else choices[: len(rows)], *adapter)
    return y.view(result.shape)


class StepAdapters:
    """It keeps nothing of the model. With `are_named`, each row has the adapter it names, and else the active ones."""

    def __init__(self, model: Model, rows: int, *, are_named: bool) -> None:
        classes, device = lora.layer_classes(), model.device
        layers = [module for module in model.modules() if isinstance(module, classes)]
        self._are_named = are_named
        self.names = [lora.NO_ADAPTER, *sorted({name for layer in layers for name in self._adapters_of(layer)})]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._choices = torch.zeros(rows, dtype=torch.long, device=device) if are_named else None
        self._loaded: list[str | None] = []
        self._seeds = torch.zeros(len(layers), dtype=torch.long, device=device) if live_dropouts(model) else None

    def _adapters_of(self, layer: nn.Module) -> dict[str, lora.Lora]:
        if (adapters := lora.adapters_of(layer, are_named=self._are_named)) is None:
            raise NotReplayable(f"its {type(layer).__name__} has more than plain LoRA")
        return adapters

    def _forward_of(self, layer: Any, seed: Tensor | None, choices: Tensor | None) -> functools.partial[Tensor]:
        adapters = tuple(
            RowAdapter(down, up, seed if rate else None, levels_of(rate), self._numbers[name], scale)
            for name, (down, up, scale, rate) in self._adapters_of(layer).items()
        )
        return functools.partial(_forward, layer.base_layer, adapters, choices)

    def twin(self, model: Model) -> Model:
        """The model whose step is recorded."""
        twin = Twin(model)
        if self._are_named and twin.has_unknown_wrappers(twin.model):
            raise NotReplayable("a wrapper of its forward may miss its rows' adapters")
        for number, layer in enumerate(twin.layers):
            seed = None if self._seeds is None else self._seeds[number : number + 1]
            vars(layer)["forward"] = self._forward_of(layer, seed, self._choices)
        return twin.model

    def probe(self, model: Model, dtype: torch.dtype) -> None:
        """Compares a layer of each class with PEFT's code. It gets random `up`s, as a new adapter's are zeros."""
        generator, classes, device = torch.Generator().manual_seed(0), lora.layer_classes(), model.device

        def noise(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype).to(device)

        numbers = [row % len(self.names) for row in range(max(len(self.names), _PROBED_ROWS))]
        choices = upload(numbers, torch.long, device) if self._are_named else None
        options = {lora.NAMES: [self.names[number] for number in numbers]} if self._are_named else {}
        for original in {type(x): x for x in model.modules() if isinstance(x, classes)}.values():
            layer = twin_of(original).eval()
            for up in layer.lora_B.values():
                up.weight = nn.Parameter(noise(*up.weight.shape, dtype=up.weight.dtype))
            x = noise(len(numbers), 1, layer.in_features, dtype=dtype)
            stock, ours = layer(x, **options), self._forward_of(layer, None, choices)(x)
            precision = closeness.coarsest(closeness.precision_of(model), dtype)
            if ours.dtype is not stock.dtype or not closeness.is_within(closeness.error(ours, stock), 0.0, precision):
                raise NotReplayable(f"its {type(layer).__name__} does not compute LoRA as we do")

    def choose(self, rows: Sequence[Row]) -> None:
        """A name that the model no longer has is none, as in PEFT."""
        if self._choices is not None and (names := [row.adapter for row in rows]) != self._loaded:
            numbers = [self._numbers.get(name or lora.NO_ADAPTER, 0) for name in names]
            numbers += [0] * (len(self._choices) - len(rows))
            self._choices.copy_(upload(numbers, torch.long, self._choices.device))
            self._loaded = names

    def draw(self) -> None:
        """New masks, for the next step."""
        if self._seeds is not None:
            with random_draws:
                self._seeds.random_(1, None)

"""The calls that `bench` times beside generate: a forward, or a training step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastpatch.cli import capacity, inputs
from fastpatch.cli.inputs import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def forward(model: PreTrainedModel, skeleton: PreTrainedModel, batch: Inputs) -> Callable[[], Any]:
    return torch.no_grad()(partial(model, **inputs.for_forward(batch, skeleton)))


def training_step(model: PreTrainedModel, skeleton: PreTrainedModel, batch: Inputs) -> Callable[[], Any]:
    """A forward and a backward pass. An optimiser would take the same time with and without fastpatch.

    A language model gets its own loss. Any other has no labels here, so its loss is its first output's mean square.
    """
    batch = inputs.for_forward(batch, skeleton)
    if capacity.takes(skeleton.forward, "labels") and skeleton.get_output_embeddings() is not None:
        batch = batch | {"labels": batch.get("decoder_input_ids", batch.get("input_ids"))}
    if skeleton.can_generate():
        batch = batch | {"use_cache": False}

    def step() -> None:
        output = next(x for x in tree_leaves(model(**batch)) if isinstance(x, Tensor) and x.requires_grad)
        (output.float().square().mean() if output.dim() else output).backward()
        model.zero_grad()

    return step

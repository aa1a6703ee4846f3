"""Runs the prompts of a generate call."""

from typing import Any

from torch import Tensor

from fastpatch.compat import generation
from fastpatch.compat.generation import Config, Inputs, Model
from fastpatch.generation.turns import host_turn
from fastpatch.patching.padding.prompts import skipping_unseen_padding


def run_prompt(
    model: Model, input_ids: Tensor, config: Config, model_kwargs: Inputs, *, shows_cache: bool = False
) -> Any:
    """The model's outputs, with the cache of `model_kwargs` filled. Only their last position's logits are valid."""

    def run() -> Any:
        with host_turn(model.device):
            return generation.prefill(model, input_ids, config, model_kwargs)

    return run() if shows_cache else skipping_unseen_padding(model, model_kwargs, run)

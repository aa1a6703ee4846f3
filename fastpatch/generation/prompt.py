"""Runs the prompts of a generate call."""

from typing import Any

from torch import Tensor

from fastpatch.compat import generation
from fastpatch.compat.generation import Config, Inputs, Model
from fastpatch.generation.turns import host_turn


def run_prompt(model: Model, input_ids: Tensor, config: Config, model_kwargs: Inputs) -> Any:
    """The model's outputs, with the cache of `model_kwargs` filled."""
    with host_turn(model.device):
        return generation.prefill(model, input_ids, config, model_kwargs)

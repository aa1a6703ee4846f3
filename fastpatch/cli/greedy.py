"""The generate call that `verify` compares and `bench` times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def greedy_tokens(model: PreTrainedModel, prompt: Tensor, count: int, **options: Any) -> Tensor:
    """Exactly `count` new tokens a row, whatever the model's own generation settings."""
    options |= {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, **options)
    return output[:, -count:]

"""The generate call that `verify` compares and `bench` times."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastpatch.cli.output import quietly

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@quietly()
def greedy_tokens(model: PreTrainedModel, inputs: Mapping[str, Any], count: int, **options: Any) -> Tensor:
    """Exactly `count` new tokens a row, whatever the model's own generation settings."""
    options |= {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 0  # a config alone may not have one
    return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, **options)[:, -count:]


def shared_start(first: list[int], second: list[int]) -> int:
    """How many tokens are alike before the first that differs."""
    unlike = (index for index, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(unlike, min(len(first), len(second)))

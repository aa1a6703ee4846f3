"""Runs generate along given tokens, so that the logits of two models can be compared step by step."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import caches, generation
from fastpatch.generation.entry import installed_on
from fastpatch.graphs.recording import device_obstacle

_MOST_TOKENS = 12
_NOT_FOR_GENERATE = ("labels", "decoder_input_ids", "decoder_attention_mask", "position_ids")


def count_tokens(patched: nn.Module, inputs: Mapping[str, Any]) -> int:
    """How many tokens to generate after these inputs. It is 0 where no step would run on the decode kernels."""
    method = next(filter(None, map(installed_on, patched.modules())), None)
    if not (method and hasattr(patched, "generate")) or caches.keyword_in(dict(inputs)):
        return 0
    model, tokens = method.model, inputs.get("input_ids")
    length = tokens.shape[-1] if isinstance(tokens, Tensor) and not model.config.is_encoder_decoder else 0
    room = max(generation.position_limits(model), default=torch.inf) - generation.TABLE_OFFSET - length
    return 0 if device_obstacle(model.device) or room < 2 else int(min(room, _MOST_TOKENS))


def step_logits(model: Any, inputs: Mapping[str, Any], count: int, along: Sequence[Tensor] = ()) -> list[Tensor]:
    """The scores of each new token, on the host. The tokens are the best of `along`, or else the model's own."""
    found: list[Tensor] = []

    def force(text: Tensor, scores: Tensor) -> Tensor:
        found.append(scores.to("cpu", copy=True))
        best = (along[len(found) - 1] if len(found) <= len(along) else found[-1]).argmax(-1, keepdim=True)
        return torch.full_like(scores, -torch.inf).scatter_(1, best.to(scores.device), 0)

    given = copy.deepcopy({name: x for name, x in inputs.items() if name not in _NOT_FOR_GENERATE})
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    model.generate(**given, **lengths, do_sample=False, num_beams=1, logits_processor=generation.processor_list(force))
    return found[:count]

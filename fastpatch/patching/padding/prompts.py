"""Skips the padding of a prompt in `generate`, where the caller gets to see nothing but the last position's logits.

The traces show that the layers need no padding. No trace covers the model's code between and after them. So skipped
positions hold NaN, which would spread to the logits if that code read them, and the prompt would then run again.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastpatch.compat import caches, generation, modeling
from fastpatch.patching.padding import context
from fastpatch.patching.padding.context import Padding, PaddingNeeded
from fastpatch.patching.padding.forward import SKIPS_PADDING
from fastpatch.patching.padding.watchers import has_watchers, is_users
from fastpatch.patching.programs.entry import histories
from fastpatch.patching.programs.history import LayerHistory

_HOST_COST = 1.5  # A prompt also scatters its keys, and waits for its logits.
_READS_PADDING = "is in a model whose own code reads padding"


def _layers_of(model: nn.Module) -> list[tuple[nn.Module, LayerHistory]]:
    """Those that have run."""
    layers = (x for x in model.modules() if getattr(type(x), "_fastpatch_has_programs", False))
    return [(layer, history) for layer in layers if (history := histories.get(layer))]


def _unseen_padding(model: Any, inputs: dict[str, Any], cache: Any) -> Padding | None:
    """None unless it is worth skipping. For a large prompt it waits for the GPU, as transformers is about to."""
    mask: Any = inputs.get("attention_mask")
    if not context.is_large(model, mask) or mask.dim() != 2 or len(mask) == 1 or SKIPS_PADDING in vars(model):
        return None
    if model.config.is_encoder_decoder or modeling.returns_inner_states(model, inputs):
        return None
    if not (cache is None or caches.is_known_and_empty(cache)) or not context.can_read(mask):
        return None
    real = mask != 0
    real_tokens, real_ends = torch.stack([real.sum(), real[:, -1].sum()]).tolist()
    if real_ends < len(real) or not context.has_enough_padding(model, mask, real_tokens, _HOST_COST):
        return None
    if any(history.restarts_prompts(layer) for layer, history in _layers_of(model)) or has_watchers(model):
        return None
    if any(is_users(getattr(model, name, None)) for name in generation.SEE_THE_CACHE):
        return None
    return Padding(real.shape, real, must_not_show=True, fill=math.nan)


def _has_nan(outputs: Any) -> bool:
    return bool(outputs.logits[:, -1].isnan().any())


def skipping_unseen_padding(model: Any, inputs: dict[str, Any], prefill: Callable[[], Any]) -> Any:
    """Gives the outputs of `prefill`, which runs the model on these inputs. Their cache must be for nobody to see."""
    cache = inputs.get(caches.keyword_in(inputs) or "")
    if (padding := _unseen_padding(model, inputs, cache)) is None:
        return prefill()
    empty, has_spread = None if cache is None else caches.shallow_copy(cache), False
    with contextlib.suppress(PaddingNeeded), context.skipping(padding):
        outputs = prefill()
        if not (has_spread := padding.has_been_skipped and _has_nan(outputs)):
            return outputs
        del outputs
    if cache is not None:
        vars(cache).update(vars(empty))
    outputs = prefill()
    if has_spread and not _has_nan(outputs):
        for _, history in _layers_of(model):
            history.note_padding_needed(_READS_PADDING)
    return outputs

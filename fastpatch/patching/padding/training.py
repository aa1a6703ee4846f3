"""Skips the padding of a training call under the fused loss, where the caller gets to see nothing but that loss.

As for a prompt, NaN at the skipped positions shows whether the model's own code reads them. But NaN would also spoil
the gradient of any weight that meets those positions, such as the last norm's. So it goes only into a trial, which is
made once for each set of arguments and thrown away. The calls that count have zeros there.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.patching.padding import context
from fastpatch.patching.padding.context import Padding, PaddingNeeded
from fastpatch.patching.padding.forward import SKIPS_PADDING
from fastpatch.patching.padding.watchers import has_watchers
from fastpatch.patching.programs.attempts import Attempt, RandomState

_IGNORED = -100  # the label that transformers' losses leave out

# For each model, by the settings of a call: whether its trial has passed.
_trials: "weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]]" = weakref.WeakKeyDictionary()


def _unscored_padding(model: Any, named: dict[str, Any]) -> Tensor | None:
    """True for the real tokens, if the rest is worth skipping, and no label is at or just after it."""
    mask: Any = named.get("attention_mask")
    labels = named["labels"]
    if not (context.is_large(model, mask) and type(labels) is Tensor and mask.dim() == 2 and context.can_read(mask)):
        return None
    is_alike = (labels.shape, labels.device) == (mask.shape, mask.device) and "shift_labels" not in named
    if not is_alike or model.config.is_encoder_decoder or modeling.cache_among(named) is not None:
        return None
    real, is_labelled = mask != 0, labels != _IGNORED
    may_be_scored = is_labelled | F.pad(is_labelled[:, 1:], (0, 1))
    real_tokens, scored_padding = torch.stack([real.sum(), (may_be_scored & ~real).sum()]).tolist()
    return real if not scored_padding and context.has_enough_padding(model, mask, real_tokens) else None


def _is_only_a_loss(output: Any) -> bool:
    values = output.values() if isinstance(output, dict) else output
    return all(x is None or (isinstance(x, Tensor) and not x.dim()) for x in values)


def _passes_a_trial(model: nn.Module, real: Tensor, forward: Callable[[], Any]) -> bool:
    buffers = {x: x.clone() for x in model.buffers()}  # A model may count or average in them.
    padding = Padding(real.shape, real, must_not_show=True, fill=math.nan)
    try:
        with contextlib.suppress(PaddingNeeded), context.skipping(padding), Attempt():
            output = forward()
            return padding.has_been_skipped and _is_only_a_loss(output) and bool(output[0].isfinite())
        return False
    finally:
        for x, before in buffers.items():
            x.data.copy_(before)


def skipping_unseen_padding(model: Any, named: dict[str, Any], forward: Callable[[], Any]) -> Any:
    """Gives the output of `forward`, which calls the model with these arguments and leaves out its logits if it can."""
    settings = frozenset((name, x if type(x) is bool else x is None) for name, x in named.items())
    trials = _trials.setdefault(model, {})
    is_free = torch.is_grad_enabled() and SKIPS_PADDING not in vars(model) and context.current.get() is None
    real = _unscored_padding(model, named) if is_free and trials.get(settings, True) else None
    if real is None or has_watchers(model):
        return forward()
    draws = RandomState(real.device, may_draw=True)
    if settings not in trials:
        trials[settings] = _passes_a_trial(model, real, forward)
        draws.restore()
    with contextlib.suppress(PaddingNeeded), context.skipping(Padding(real.shape, real, must_not_show=True)):
        with Attempt() as attempt:
            output = trials[settings] and forward()
        if output and _is_only_a_loss(output):
            attempt.commit()
            return output
    output, trials[settings] = None, False
    draws.restore()
    return forward()

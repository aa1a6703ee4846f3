"""Finds the real keys in a mask, as sparse attention can hide only padding and the future."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.packed_mask import packed_once, packed_rows
from fastpatch.patching.programs.watchers import without_modes
from fastpatch.patching.sdpa import is_full_mask, is_plain_mask

_MASK_BYTES = 2**28  # that are examined at once
_last = threading.local()


def causal_key_mask(mask: Tensor) -> Tensor | None:
    """[batch, keys] if a [batch, 1, queries, keys] mask hides just the future and those keys."""
    queries, keys = mask.shape[2:]
    positions = torch.arange(keys, device=mask.device)
    key_mask, run = mask[:, 0, -1].clone(), max(_MASK_BYTES // (len(mask) * keys), 1)
    runs = zip(mask[:, 0].split(run, 1), positions[keys - queries :, None].split(run), strict=True)
    return key_mask if all(torch.equal(part, (positions <= own) & key_mask[:, None]) for part, own in runs) else None


def _remembered_key_mask(module: Any, mask: Tensor) -> Tensor | None:
    """The layers of one pass share a mask. A layer that comes round again starts a new pass, as it may have changed."""
    reference, layer, key_mask = getattr(_last, "seen", (lambda: None, 0, None))
    if reference() is not mask or module.layer_idx <= layer:
        key_mask = causal_key_mask(mask)
    _last.seen = weakref.ref(mask), module.layer_idx, key_mask
    return key_mask


def key_mask_of(module: Any, mask: Any, q: Tensor, k: Tensor) -> Tensor | None:
    """[batch, keys], if the mask can be shown to hide just the future and those keys."""
    if not is_full_mask(mask, q, k):
        return None
    if q.shape[2] == 1:
        return mask[:, 0, 0]
    is_capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    has_place = isinstance(getattr(module, "layer_idx", None), int)
    return _remembered_key_mask(module, mask) if has_place and not is_capturing else None


def padding_of(mask: Any, q: Tensor, k: Tensor) -> Tensor | None:
    """[batch, keys], if the mask can be shown to hide just those keys, from every query."""
    if not is_plain_mask(mask, q, k):
        return None
    if mask.shape[2] > 1 and mask.stride(2):
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        with without_modes():  # A layer's trace may not read values, but its program runs this on each call.
            rows = packed_rows(packed_once(mask), *mask.shape[2:])
            if not torch.equal(rows[:, 1:], rows[:, :-1]):
                return None
    return mask[:, 0, 0].expand(len(q), -1)

"""Takes padded causal attention from SDPA, which given a mask computes every score and copies shared keys."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention import attention, kernel_limit
from fastpatch.ops.dispatch import is_bare_launch
from fastpatch.patching import compat

_FEWEST_QUERIES = 512  # below this, examining the mask costs more than the kernel saves
_last = threading.local()


def causal_key_mask(mask: Tensor) -> Tensor | None:
    """[batch, keys] if a [batch, 1, queries, keys] mask hides just the future and those keys."""
    queries, keys = mask.shape[2:]
    positions = torch.arange(keys, device=mask.device)
    past = positions <= positions[keys - queries :, None]
    key_mask = mask[:, 0, -1].clone()
    return key_mask if torch.equal(mask[:, 0], past & key_mask[:, None]) else None


def _remembered_key_mask(module: Any, mask: Tensor) -> Tensor | None:
    """The layers of one pass share a mask. A layer that comes round again starts a new pass, as it may have changed."""
    reference, layer, key_mask = getattr(_last, "seen", (lambda: None, 0, None))
    if reference() is not mask or module.layer_idx <= layer:
        key_mask = causal_key_mask(mask)
    _last.seen = weakref.ref(mask), module.layer_idx, key_mask
    return key_mask


def _sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    mask, scale = args[0] if len(args) == 1 else None, kwargs.get("scaling") or q.shape[-1] ** -0.5
    if (
        type(mask) is Tensor
        and mask.dtype is torch.bool
        and _FEWEST_QUERIES <= q.shape[2] <= k.shape[2]
        and mask.shape == (len(q), 1, q.shape[2], k.shape[2])
        and len(q) == len(k)
        and is_bare_launch(q, k, v)
        and not kernel_limit(q, k, v, None, None, scale)
        and not kwargs.get("dropout")
        and all(kwargs.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
        and isinstance(getattr(module, "layer_idx", None), int)
        and not (torch.is_autocast_enabled("cuda") or torch.cuda.is_current_stream_capturing())
        and (key_mask := _remembered_key_mask(module, mask)) is not None
    ):
        return attention(q, k, v, scale, True, key_mask), None
    return compat.stock_sdpa()(module, q, k, v, *args, **kwargs)


class _Table:
    """transformers' table of attention functions, with its own SDPA function wrapped."""

    def __getattr__(self, name: str) -> Any:
        return getattr(compat.attention_table(), name)

    def __getitem__(self, name: str) -> Any:
        return compat.attention_table()[name]

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        function = compat.attention_table().get_interface(*args, **kwargs)
        return _sdpa_or_kernel if function is compat.stock_sdpa() else function


PADDED_ATTENTION = _Table()

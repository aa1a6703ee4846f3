"""Takes causal attention from SDPA where our kernels are faster. Given a mask, SDPA computes every score."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import modeling
from fastpatch.ops.attention.decode import decode_attention, decode_limit
from fastpatch.ops.attention.flash import attention, kernel_limit, runs_wgmma
from fastpatch.ops.core.dispatch import is_intercepted, launches_directly
from fastpatch.patching import masked_attention

# Without a mask, cuDNN is about as fast on shorter prompts, and faster on too few heads to fill the GPU. But below
# both sizes a call waits for the host, where cuDNN takes 50 ms to make a plan for each new length and thread.
_FEWEST_UNMASKED_QUERIES, _FEWEST_IN_ALL_HEADS = 2048, 32768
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


def _outruns_sdpa(module: Any, q: Tensor, k: Tensor, causal: bool | None) -> bool:
    """Without a mask, only on Hopper, for causal prompts that are large in both ways or in neither."""
    is_long, fills_the_gpu = q.shape[2] >= _FEWEST_UNMASKED_QUERIES, q.shape[:3].numel() >= _FEWEST_IN_ALL_HEADS
    return (
        q.shape[2] == k.shape[2]
        and is_long == fills_the_gpu
        and q.shape[3] in (64, 96, 128, 256)
        and (getattr(module, "is_causal", True) if causal is None else causal)
        and runs_wgmma(q.get_device())
    )


def _is_plain_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    expected = torch.bool, q.device, (len(q), 1, q.shape[2], k.shape[2])
    return type(mask) is Tensor and (mask.dtype, mask.device, mask.shape) == expected


def key_mask_of(module: Any, mask: Any, q: Tensor, k: Tensor) -> Tensor | None:
    """[batch, keys], if the mask can be shown to hide just the future and those keys."""
    if not _is_plain_mask(mask, q, k):
        return None
    if q.shape[2] == 1:
        return mask[:, 0, 0]
    is_capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    has_place = isinstance(getattr(module, "layer_idx", None), int)
    return _remembered_key_mask(module, mask) if has_place and not is_capturing else None


def _reaches_kernel(x: Any, y: Any, z: Any) -> bool:
    """A recording's interceptor passes our ops on. One of a training step keeps SDPA, as its eager run does."""
    is_recorded = is_intercepted() and not torch.is_grad_enabled()
    return (is_recorded and type(x) is Tensor and x.is_cuda) or launches_directly(x, y, z)


def _is_step_bias(bias: Any, q: Tensor, k: Tensor) -> bool:
    return (
        q.shape[2] == 1
        and _reaches_kernel(bias, q, None)
        and (bias.dtype, bias.device, bias.shape[1:]) == (q.dtype, q.device, (q.shape[1], 1, k.shape[2]))
        and len(bias) in (1, len(q))
    )


def _is_worth_a_look(module: Any, q: Tensor, k: Tensor, mask: Any, causal: bool | None) -> bool:
    if q.shape[2] == 1:
        return _is_plain_mask(mask, q, k) or (mask is None and is_intercepted())
    return mask is None and _outruns_sdpa(module, q, k, causal)


def sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    scale = q.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    bias = kwargs.get("position_bias")
    if (
        len(args) == 1
        and q.is_cuda
        and _is_worth_a_look(module, q, k, args[0], kwargs.get("is_causal"))
        and _reaches_kernel(q, k, v)
        and len(q) == len(k)
        and k.shape == v.shape
        and q.shape[1] == k.shape[1] * getattr(module, "num_key_value_groups", 1)
        and not (decode_limit(q, k, v) if q.shape[2] == 1 else kernel_limit(q, k, v, None, None, scale))
        and not (kwargs.get("dropout") or torch.is_autocast_enabled("cuda"))
        and all(kwargs.get(name) is None for name in ("softcap", "s_aux"))
        and (bias is None or _is_step_bias(bias, q, k))
    ):
        (mask,) = args
        if q.shape[2] == 1:
            return decode_attention(q, k, v, None if mask is None else mask[:, 0, 0], bias, None, scale, 0.0), None
        return attention(q, k, v, scale, True), None
    return masked_attention.sdpa_or_kernel(module, q, k, v, *args, **kwargs)


class Table:
    """transformers' table of attention functions, with another in place of its own SDPA function."""

    def __init__(self, sdpa: Callable[..., Any]) -> None:
        self._sdpa = sdpa

    def __getattr__(self, name: str) -> Any:
        return getattr(modeling.attention_table(), name)

    def __getitem__(self, name: str) -> Any:
        return modeling.attention_table()[name]

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        function = modeling.attention_table().get_interface(*args, **kwargs)
        return self._sdpa if function is modeling.stock_sdpa() else function


CAUSAL_ATTENTION = Table(sdpa_or_kernel)

"""Takes causal attention from SDPA where our kernels are faster. Given a mask, SDPA computes every score."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention import attention, kernel_limit, runs_wgmma
from fastpatch.ops.decode_attention import decode_attention
from fastpatch.ops.dispatch import is_bare_launch, is_intercepted
from fastpatch.patching import compat

_FEWEST_QUERIES = 512  # below this, examining the mask costs more than the kernel saves
_FEWEST_UNMASKED_QUERIES = 2048  # below this, cuDNN is as fast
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


def _outruns_sdpa(module: Any, q: Tensor, k: Tensor, causal: bool | None) -> bool:
    """Without a mask, only on long causal prompts on Hopper."""
    return (
        _FEWEST_UNMASKED_QUERIES <= q.shape[2] == k.shape[2]
        and q.shape[3] in (64, 128)
        and (getattr(module, "is_causal", True) if causal is None else causal)
        and runs_wgmma(q.get_device())
    )


def _is_plain_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    expected = torch.bool, q.device, (len(q), 1, q.shape[2], k.shape[2])
    return type(mask) is Tensor and (mask.dtype, mask.device, mask.shape) == expected


def _is_examinable(module: Any, mask: Any, q: Tensor, k: Tensor) -> bool:
    return (
        _is_plain_mask(mask, q, k)
        and isinstance(getattr(module, "layer_idx", None), int)
        and not torch.cuda.is_current_stream_capturing()
    )


def _reaches_kernel(x: Any, y: Any, z: Any) -> bool:
    """A recorded step needs no gradient, and its interceptor passes our ops on."""
    return is_bare_launch(x, y, z) or (is_intercepted() and type(x) is Tensor and x.is_cuda)


def _is_step_bias(bias: Any, q: Tensor, k: Tensor) -> bool:
    return (
        q.shape[2] == 1
        and _reaches_kernel(bias, q, None)
        and (bias.dtype, bias.device, bias.shape[1:]) == (q.dtype, q.device, (q.shape[1], 1, k.shape[2]))
        and len(bias) in (1, len(q))
    )


def _sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    scale = q.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    bias = kwargs.get("position_bias")
    if (
        len(args) == 1
        and (_FEWEST_QUERIES <= q.shape[2] <= k.shape[2] or (q.shape[2] == 1 and _is_plain_mask(args[0], q, k)))
        and _reaches_kernel(q, k, v)
        and len(q) == len(k)
        and k.shape == v.shape
        and q.shape[1] == k.shape[1] * getattr(module, "num_key_value_groups", 1)
        and not kernel_limit(q, k, v, None, None, scale)
        and not (kwargs.get("dropout") or torch.is_autocast_enabled("cuda"))
        and all(kwargs.get(name) is None for name in ("softcap", "s_aux"))
        and (bias is None or _is_step_bias(bias, q, k))
    ):
        (mask,) = args
        if q.shape[2] == 1:
            return decode_attention(q, k, v, mask[:, 0, 0], bias, scale), None
        if mask is None and _outruns_sdpa(module, q, k, kwargs.get("is_causal")):
            return attention(q, k, v, scale, True), None
        if _is_examinable(module, mask, q, k) and (key_mask := _remembered_key_mask(module, mask)) is not None:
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


CAUSAL_ATTENTION = _Table()

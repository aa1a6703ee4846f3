"""Takes causal attention from SDPA where our kernels are faster. Given a mask, SDPA computes every score."""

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


def is_full_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    """Whether it is boolean, with a row for each query."""
    expected = torch.bool, q.device, (len(q), 1, q.shape[2], k.shape[2])
    return type(mask) is Tensor and (mask.dtype, mask.device, mask.shape) == expected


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
        return is_full_mask(mask, q, k) or (mask is None and is_intercepted())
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

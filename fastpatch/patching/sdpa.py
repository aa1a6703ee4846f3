"""Stands in for SDPA in a module's forward: on our kernels where they apply, and never waiting for cuDNN's plans.

SDPA turns a mask into a bias and computes every score. Our kernel packs it into bits on the GPU, and skips the keys
that lie before or after all that a tile of queries sees. Nothing is read on the host.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpatch.compat import modeling
from fastpatch.compat.replaced import is_replaced
from fastpatch.ops.attention.decode import MOST_QUERIES, decode_attention, decode_limit
from fastpatch.ops.attention.flash import MAX_TRAINED_HEAD_SIZE, attention, kernel_limit, launch_attention, runs_wgmma
from fastpatch.ops.attention.sdpa import TORCH_SDPA, Attention, is_sdpa_replaced, unplanned_sdpa
from fastpatch.ops.core.dispatch import is_intercepted, is_transformed
from fastpatch.ops.core.library import device_problem
from fastpatch.patching.overlay import Overlay, globals_used, with_globals

_SDPA = "scaled_dot_product_attention"
_LONG_PROMPT = 2048  # from here on, torch's flash kernel is taken to be faster than our portable one
_LONG_TRAINED_ROW = 512  # and from here on, than our portable backward pass

# Each global through which code may reach SDPA, with a stand-in that leads to ours.
_FUNCTIONAL = Overlay(F, **{_SDPA: unplanned_sdpa})
_NN = Overlay(nn, functional=_FUNCTIONAL)
_STAND_INS = (F, _FUNCTIONAL), (nn, _NN), (torch, Overlay(torch, nn=_NN)), (TORCH_SDPA, unplanned_sdpa)


def is_full_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    """Whether it is boolean, with a row for each query."""
    return is_plain_mask(mask, q, k) and (mask.shape[0], mask.shape[2]) == (q.shape[0], q.shape[2])


def is_plain_mask(mask: Any, q: Tensor, k: Tensor) -> bool:
    """Whether it is boolean, and the same for all heads."""
    if type(mask) is not Tensor or mask.dtype is not torch.bool or mask.get_device() != q.get_device():
        return False
    (batch, _, queries, _), keys, shape = q.shape, k.shape[2], tuple(mask.shape)
    return shape[1:] in ((1, queries, keys), (1, 1, keys)) and shape[0] in (1, batch)


def _reaches_op(q: Any, *others: Any) -> bool:
    """Whether our op would launch a kernel on these, or be seen by a recording. Other tracers keep SDPA."""
    if type(q) is not Tensor:
        return False
    index = q.get_device()
    for x in others:
        if type(x) is not Tensor or x.get_device() != index:
            return False
    if torch._C._len_torch_dispatch_stack():
        return is_intercepted()
    return q.is_cuda and not (is_transformed() or device_problem(index))


def _trains_on_kernel(q: Tensor, mask: Any, dropout: float) -> bool:
    """A user who asks for SDPA's plain maths, as for a second derivative, gets that."""
    if not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()):
        return False
    if not q.is_cuda:  # Only a recording comes here, and it must draw the masks of a call that does not.
        return not dropout
    is_worth_it = mask is not None or q.shape[2] < _LONG_TRAINED_ROW
    return runs_wgmma(q.get_device()) or (is_worth_it and q.shape[3] <= MAX_TRAINED_HEAD_SIZE)


def _attend_with_one_query(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float) -> Tensor | None:
    if not q.is_cuda or not (mask is None or is_full_mask(mask, q, k)) or decode_limit(q, k, v):
        return None
    if bias is not None and not (
        _reaches_op(q, bias)
        and not (bias.requires_grad and torch.is_grad_enabled())
        and (bias.dtype, bias.shape[1:]) == (q.dtype, (q.shape[1], 1, k.shape[2]))
        and bias.shape[0] in (1, q.shape[0])
    ):
        return None
    return decode_attention(q, k, v, None if mask is None else mask[:, 0, 0], bias, None, scale, 0.0)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor | None:
    """None for a call that stays with SDPA.

    With dropout, the choice does not depend on gradients: both runs of a reentrant checkpoint must draw the same masks.
    """
    dropout = options.get("dropout", 0.0)
    if type(dropout) not in (int, float) or options.get("softcap") is not None or options.get("s_aux") is not None:
        return None
    if not _reaches_op(q, k, v) or q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not q.numel():
        return None
    (batch, heads, queries, size), (key_rows, key_heads, keys, key_size) = q.shape, k.shape
    scale = size**-0.5 if options.get("scaling") is None else options["scaling"]
    bias = options.get("position_bias")
    if (heads, size) != (key_heads * getattr(module, "num_key_value_groups", 1), key_size):
        return None
    if type(scale) not in (int, float) or not key_rows or batch % key_rows:
        return None
    trains = dropout != 0 or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
    if trains and not (0 <= dropout < 1 and queries > 1 and _trains_on_kernel(q, mask, dropout)):
        return None
    if queries == 1:
        return _attend_with_one_query(*Attention(q, k, v).as_autocast_would()[:3], mask, bias, scale)
    if bias is not None or batch != key_rows or (queries != keys and queries <= MOST_QUERIES and not trains):
        return None
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        is_faster = trains or (q.is_cuda and (runs_wgmma(q.get_device()) or queries < _LONG_PROMPT))
        if not is_faster or (is_causal and queries != keys):
            return None
    elif is_plain_mask(mask, q, k):
        rows = mask if mask.shape == (batch, 1, queries, keys) else mask.expand(batch, 1, queries, -1)
        is_causal, mask = False, rows.squeeze(1) if rows.stride(2) else rows[:, 0, 0]
    else:
        return None
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        q, k, v = Attention(q, k, v).as_autocast_would()[:3]
    if q.is_cuda and kernel_limit(q, k, v, None, scale, takes_fp32=not trains):
        return None
    if not (trains or is_compiling() or is_intercepted()):  # All that the op would check is known by now.
        return launch_attention(q, k, v, mask, None, None, scale, bool(is_causal), 0)[0]
    return attention(q, k, v, scale, bool(is_causal), mask, None, dropout)


def _trains_in_full_precision(q: Tensor) -> bool:
    """Neither our kernel nor cuDNN takes such fp32 queries, and a short call would feel the time to find that out."""
    return q.is_cuda and q.requires_grad and not torch.is_autocast_enabled("cuda")


def _unplanned(*args: Any, **kwargs: Any) -> Any:
    return redirected(modeling.stock_sdpa())(*args, **kwargs)


def _is_original(function: Any) -> bool:
    """Whether this function from transformers' table is its own for SDPA, and leads to torch's own."""
    if function is not modeling.stock_sdpa() or is_sdpa_replaced():
        return False
    return not any(map(is_replaced, (function, *modeling.sdpa_helpers())))


def why_not_original() -> str | None:
    """The reason for which no kernel of ours may stand in for the "sdpa" of transformers' table, if there is one."""
    is_original = _is_original(modeling.attention_table().get_interface("sdpa", None))
    return None if is_original else "its SDPA function has been replaced"


def sdpa_or_kernel(module: Any, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of transformers' SDPA function."""
    if type(q) is Tensor and q.dtype is torch.float32 and _trains_in_full_precision(q):
        return modeling.stock_sdpa()(module, q, k, v, *args, **kwargs)
    if len(args) == 1 and (out := _attend(module, q, k, v, args[0], kwargs)) is not None:
        return out, None
    return _unplanned(module, q, k, v, *args, **kwargs)


class Table:
    """transformers' table of attention functions, with another in place of its own SDPA function."""

    def __init__(self, sdpa: Callable[..., Any]) -> None:
        self._sdpa = sdpa

    def __getattr__(self, name: str) -> Any:
        return getattr(modeling.attention_table(), name)

    def __getitem__(self, name: str) -> Any:
        return self._ours(modeling.attention_table()[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(modeling.attention_table().get_interface(*args, **kwargs))

    def _ours(self, function: Any) -> Any:
        return self._sdpa if _is_original(function) else redirected(function)


DENSE_ATTENTION, TORCH_ATTENTION = Table(sdpa_or_kernel), Table(_unplanned)


def uses_attention_table(forward: Any) -> bool:
    """Whether a forward gets its attention function from transformers' table, in a way that we can follow."""
    used = globals_used(forward)
    if modeling.ATTENTION_TABLE not in used or modeling.lacks(*modeling.ATTENTION_INTERFACE):
        return False
    return used[modeling.ATTENTION_TABLE] is modeling.attention_table()


def redirections(function: Any, table: Table = DENSE_ATTENTION) -> list[tuple[str, Any]]:
    """The globals to replace, so that a function's attention goes through this table, or to our choice of kernel."""
    found: list[tuple[str, Any]] = [(modeling.ATTENTION_TABLE, table)] if uses_attention_table(function) else []
    if inspect.isfunction(body := inspect.unwrap(function)) and _SDPA in body.__code__.co_names:
        used = globals_used(function).items()
        found += [(name, stand_in) for name, value in used for real, stand_in in _STAND_INS if value is real]
    return found


def redirected(function: Any, table: Table = DENSE_ATTENTION) -> Any:
    """A copy of a function with those globals replaced. One that needs none, or is no plain function, is as given."""
    return _redirected(function, table) if inspect.isfunction(function) else function


@functools.lru_cache(maxsize=256)
def _redirected(function: Any, table: Table) -> Any:
    replacements = redirections(function, table)
    return with_globals(function, *replacements) if replacements else function

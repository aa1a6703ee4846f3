"""Modes that run a model with exact sums, for the checks that a graph must pass before its first use.

Two runs that differ only in their padding add up the same numbers in another order. `exact_sums` takes that difference
away, so that such runs give equal bits in any dtype, and a router breaks its ties alike in both.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.flash import attention_op
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, TORCH_SDPA, Attention
from fastpatch.ops.core.dispatch import FLOAT_TYPES, Interceptor
from fastpatch.ops.core.operands import on_host_if_small
from fastpatch.ops.sparse.block_attention import block_attention

aten = torch.ops.aten
_MOST_WIDENED = 2**22  # values of one operand at a time
_TERMS_IN_FP32 = 128  # of one partial sum
_ROW_SUMS = (aten.native_layer_norm.default, aten.mean.dim, aten.linalg_vector_norm.default)


def _widened(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x


def _product(a: Tensor, b: Tensor) -> Tensor:
    rows = max(_MOST_WIDENED // max(a[:1].numel(), b[:1].numel(), 1), 1)
    parts = (on_host_if_small(*pair) for pair in zip(a.split(rows), b.split(rows), strict=True))
    return torch.cat([(x.double() @ y.double()).to(a.dtype) for x, y in parts]).to(a.device)


def _without_hidden_ends(call: Attention) -> Attention:
    """Leaves out the first and the last keys that no query sees. Most slots of a static cache are such."""
    given = call.attn_mask
    if given is None or given.dtype is not torch.bool or given.shape[-1] != call.key.shape[2]:
        return call
    (mask,) = on_host_if_small(given)
    seen = mask.reshape(-1, mask.shape[-1]).any(0).cpu().nonzero()[:, 0].tolist()
    kept = slice(seen[0], seen[-1] + 1) if seen else slice(None)
    return call._replace(key=call.key[:, :, kept], value=call.value[:, :, kept], attn_mask=given[..., kept])


def _attention(call: Attention) -> Tensor:
    """A few heads at a time."""
    q, k, v, *masks = on_host_if_small(*(x for x in call[:4] if x is not None))
    mask = masks[0] if masks else None
    group, count = q.shape[1] // k.shape[1], max(_MOST_WIDENED // max(len(q) * k.shape[2:].numel(), 1), 1)
    settings: Any = {"is_causal": call.is_causal, "scale": call.scale, "enable_gqa": call.enable_gqa}
    results = []
    for first in range(0, k.shape[1], count):
        own, served = slice(first, first + count), slice(first * group, (first + count) * group)
        part = mask if mask is None or mask.dim() < 3 or mask.shape[-3] == 1 else mask[..., served, :, :]
        keys = (x[:, own].repeat_interleave(max(len(q) // len(x), 1), 0) for x in (k, v))  # beams may share them
        operands = map(_widened, (q[:, served], *keys, part))
        results.append(TORCH_SDPA(*operands, **settings).to(q.dtype))
    return torch.cat(results, 1).to(call.query.device)


class _ExactAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SDPA_FUNCTIONS:
            call = Attention(*args, **(kwargs or {})).as_autocast_would()
            if call.query.dim() == 4 and not call.dropout_p:
                with torch._C._DisableTorchDispatch():  # its copies to the host are not the model's
                    return _attention(_without_hidden_ends(call))
        return func(*args, **(kwargs or {}))


def _linear(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Its products are in fp32, as most GPUs are 64 times slower in fp64. Only their partial sums are added in that."""
    count = max(_MOST_WIDENED // max(*a.shape, 1), 1)  # of columns at a time
    depth = _TERMS_IN_FP32 if a.dtype is torch.float32 else max(len(b), 1)
    biases = (a.new_zeros(()) if bias is None else bias).expand(len(a), b.shape[1]).split(count, 1)
    results, terms = [], a.float().split(depth, 1)
    for columns, total in zip(b.split(count, 1), biases, strict=True):
        parts = (x @ y for x, y in zip(terms, columns.float().split(depth), strict=True))
        results.append(sum(parts, total.double()).to(a.dtype))
    return torch.cat(results, 1)


class _PreciseRows(Interceptor):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(func, "reference"):  # one of our ops
            with self:
                return func.reference(*args)
        if func in (aten.mm.default, aten.addmm.default) and not kwargs and args[0].dtype in FLOAT_TYPES:
            return _linear(*args[-2:], *args[:-2])
        result = func(*args, **kwargs)
        if func not in _ROW_SUMS or args[0].dtype not in FLOAT_TYPES or kwargs.get("dtype"):
            return result
        wide = func(*map(_widened, args), **kwargs)
        return tree_map(lambda exact, rounded: exact.to(rounded.dtype), wide, result)


class _ExactOperators(Interceptor):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (decode_attention, attention_op, block_attention):
            return func.reference(*args)
        if not args or getattr(args[0], "dtype", None) not in FLOAT_TYPES:
            return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or args[0].dtype
        if func is aten.bmm.default:
            return _product(*args)
        if func is aten._softmax.default:
            return func(args[0].double(), args[1], False).to(torch.float32 if args[2] else dtype)
        if func in (aten.baddbmm.default, aten.sum.dim_IntList, aten.logsumexp.default) and "dtype" not in kwargs:
            return func(*map(_widened, args), **kwargs).to(dtype)
        return func(*args, **kwargs)


@contextlib.contextmanager
def exact_sums() -> Iterator[None]:
    """Runs attention, and the products and sums that it is spelled with, in fp64, and rounds each result once."""
    with _ExactOperators(), _ExactAttention():
        yield


@contextlib.contextmanager
def precise_rows() -> Iterator[None]:
    """`exact_sums`, with more precise linear layers and norms too. It is the reference of the rule for closeness."""
    with exact_sums(), _PreciseRows():
        yield

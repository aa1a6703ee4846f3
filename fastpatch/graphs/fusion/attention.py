"""SDPA on a few queries becomes our decode attention, which reads only the keys that the mask shows.

Callers repeat grouped heads for SDPA. That copy is put off, so that our kernel can read the heads where they are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.operands import Attention
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.flash import kernel_limit

_MOST_QUERIES = 32


def _repeated_heads(launches: Launches, x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor | None:
    """The copy of [batch, kv_heads, repeats, keys, size] that `reshape` makes."""
    if x.dim() != 5 or x.stride(2) or x.shape[2] < 2 or memory_format is not torch.contiguous_format:
        return None
    if not x.is_floating_point() or not x.numel():
        return None
    copy = launches.unwritten(x, x.shape)
    launches.lazy_copies[copy.untyped_storage()] = x
    return copy


RULES: Rules = {torch.ops.aten.clone.default: _repeated_heads}


class DecodeAttention(TorchFunctionMode):
    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches = launches
        self._all_keys: dict[int, Tensor] = {}  # masks that hide nothing, by length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and set(types) <= {Tensor}:
            call = Attention(*args, **(kwargs or {})).as_autocast_would()
            if (result := self._attend(call)) is not None:
                return result
        return func(*args, **(kwargs or {}))

    def _unrepeated(self, x: Tensor) -> Tensor:
        source = self._launches.lazy_copies.get(x.untyped_storage())
        if source is None or not x.is_contiguous():
            return x
        batch, heads, repeats, keys, size = source.shape
        return source[:, :, 0] if x.shape == (batch, heads * repeats, keys, size) else x

    def _attend(self, call: Attention) -> Tensor | None:
        q, k, v, mask = call[:4]
        if call.dropout_p or call.is_causal or {q.dim(), k.dim(), v.dim()} != {4} or q.shape[2] > _MOST_QUERIES:
            return None
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        if k.shape != v.shape or len(k) != batch or (heads % k.shape[1] if call.enable_gqa else heads != k.shape[1]):
            return None
        if mask is not None and not (
            mask.dtype is torch.bool
            and mask.dim() == 4
            and mask.shape[1::2] == (1, keys)
            and 1 in (batch, mask.shape[2])
        ):
            return None
        scale = size**-0.5 if call.scale is None else call.scale
        if q.is_cuda and kernel_limit(q, k, v, None, None, scale):
            return None
        if (sources := (self._unrepeated(k), self._unrepeated(v)))[0].shape == sources[1].shape:
            k, v = sources
        if mask is not None and mask.shape[2] > 1:  # each query is a row of its own
            k, v = (x.expand(queries, -1, -1, -1) for x in (k, v))
            return decode_attention(q.transpose(0, 2), k, v, mask[0, 0], None, scale).permute(1, 2, 0, 3)
        if mask is None and keys not in self._all_keys:
            self._all_keys[keys] = q.new_ones(1, keys, dtype=torch.bool)
        key_mask = (self._all_keys[keys] if mask is None else mask[:, 0, 0]).expand(batch, keys)
        # Queries that share their keys and mask are so many more heads.
        return decode_attention(q.reshape(batch, -1, 1, size), k, v, key_mask, None, scale).view(q.shape)


MODE = DecodeAttention

"""SDPA on a few queries becomes our decode attention, whose launch takes in the new token's RoPE and cache write.

Callers repeat grouped heads for SDPA. That copy is put off, so that our kernel can read the heads where they are.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpatch.graphs.fusion.launches import Launches, Rules
from fastpatch.graphs.fusion.steps import View
from fastpatch.ops.attention.decode import MOST_QUERIES, decode_attention, decode_limit
from fastpatch.ops.attention.new_token import NewToken
from fastpatch.ops.attention.pages import pages_behind, whole_stand_in
from fastpatch.ops.attention.sdpa import SDPA_FUNCTIONS, Attention
from fastpatch.ops.core.operands import is_same_view, storage_of
from fastpatch.programs import recorder


def _repeated_heads(launches: Launches, x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor | None:
    """The copy of [batch, kv_heads, repeats, keys, size] that `reshape` makes."""
    if x.dim() != 5 or x.stride(2) or x.shape[2] < 2 or memory_format is not torch.contiguous_format:
        return None
    if not x.is_floating_point() or not x.numel():
        return None
    return launches.pending.put_off(
        launches.pending.allocate(x.shape, x.dtype, x.device), torch.ops.aten.clone.default, x
    )


def unrepeated(launches: Launches, x: Tensor) -> Tensor:
    """The distinct heads of [batch, heads, keys, size], or of [1, batch * heads, keys, size] with their own batch."""
    if pages_behind(x):
        return whole_stand_in(x)
    step = launches.pending.source_of(x)
    if step and step.func is torch.ops.aten.clone.default and not isinstance(source := step.args[0], View):
        is_repeated = source.dim() == 5 and not source.stride(2) and source.shape[3:] == x.shape[2:]
        if is_repeated and x.is_contiguous() and x.dtype is source.dtype and len(x) in (1, len(source)):
            return source[:, :, 0]
    return x if x.stride(1) else x[:, 0, None]  # a slice would keep the stride of 0, and be copied for it


def _shown_by(bias: Tensor) -> Tensor:
    """Leaves out the keys that lie so far below a row's best that they get no weight. It has no axis of heads."""
    shown = ~(bias < bias.amax(-1, keepdim=True) + torch.finfo(bias.dtype).min / 2)
    return shown if bias.shape[1] == 1 else shown.any(1, keepdim=True)


def attend(
    launches: Launches,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Like SDPA with grouped heads, for a function mode. None if the kernel does not take it."""
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    if k.shape != v.shape or not q.numel() or batch % len(k) or heads % k.shape[1] or decode_limit(q, k, v):
        return None
    if mask is not None and not (
        mask.dtype in (torch.bool, q.dtype)
        and (mask.dim(), mask.shape[-1:], mask.device) == (4, (keys,), q.device)
        and all(own in (1, full) for own, full in zip(mask.shape, q.shape[:3], strict=False))
        and (mask.shape[1] == 1 or mask.dtype is not torch.bool)
    ):
        return None
    are_alike = sinks is None and (mask is None or mask.shape[1:3] == (1, 1))
    if queries > MOST_QUERIES or not (are_alike or 1 in (batch, queries)):
        return None
    bias = None if mask is None or mask.dtype is torch.bool else mask
    mask = mask if bias is None else launches.derive(bias, _shown_by)
    shape = q.shape
    if are_alike:  # the queries are so many more heads
        q = q.reshape(batch, -1, 1, size)
    elif queries > 1:  # each is a row of its own
        q, k, v = q.transpose(0, 2), k.expand(queries, -1, -1, -1), v.expand(queries, -1, -1, -1)
        mask, bias = (None if x is None else x.transpose(0, 2) for x in (mask, bias))
    key_mask = None if mask is None else mask[:, 0, 0].expand(len(q), keys)
    bias = None if bias is None else bias.expand(-1, q.shape[1], -1, -1)
    out = decode_attention(q, k, v, key_mask, bias, sinks, scale, softcap)
    return out.view(shape) if are_alike or queries == 1 else out.permute(1, 2, 0, 3)


class DecodeAttention(TorchFunctionMode):
    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches = launches

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SDPA_FUNCTIONS and set(types) <= {Tensor} and self._launches.rulebook.allows(KIND):
            call = Attention(*args, **(kwargs or {})).as_autocast_would()
            if (result := self._attend(call)) is not None:
                return result
        return func(*args, **(kwargs or {}))

    def _attend(self, call: Attention) -> Tensor | None:
        q, k, v, mask = call[:4]
        if call.dropout_p or call.is_causal or {q.dim(), k.dim(), v.dim()} != {4} or k.shape != v.shape:
            return None
        if not k.numel() or not (call.enable_gqa or q.shape[1] == k.shape[1]) or q.shape[1] % k.shape[1]:
            return None
        keys, values = (unrepeated(self._launches, x) for x in (k, v))
        if keys.shape == values.shape and len(keys) == len(k):
            k, v = keys, values
        return attend(self._launches, q, k, v, mask, scale=q.shape[3] ** -0.5 if call.scale is None else call.scale)


def _can_join(token: NewToken, q: Tensor, k: Tensor, v: Tensor, others: list[Tensor]) -> bool:
    """Whether the attention reads the token's cache and queries, and nothing else that is yet to be written."""
    if not token.write or not (is_same_view(k, token.write.keys) and is_same_view(v, token.write.values)):
        return False
    unwritten = [k, v, *(token.rotation.outputs if token.rotation else ())]
    if token.rotation and not is_same_view(q.transpose(1, 2), token.rotation.outputs[0]):
        return False
    return set(map(storage_of, unwritten)).isdisjoint(map(storage_of, others if token.rotation else [q, *others]))


def _decode_attention(launches: Launches, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor | None:
    _, bias, sinks = others[:3]
    if not q.numel() or decode_limit(q, k, v) or any(x is not None and x.dtype is not q.dtype for x in (bias, sinks)):
        return None
    token, early = launches.open, [] if sinks is None else [sinks]
    if isinstance(token, NewToken) and _can_join(token, q, k, v, [x for x in others[:3] if x is not None]):
        launches.open = None
    else:
        token, early = NewToken(), [*early, k, v]
    launches.send()
    is_settled = token.is_settled and all(map(launches.is_settled, early))
    return recorder.launch(NewToken.attend, token, q, k, v, *others, is_settled=is_settled)


KIND = "attention"
RULES: Rules = {decode_attention: _decode_attention}
PATTERNS: Rules = {torch.ops.aten.clone.default: _repeated_heads}

"""Attention on keys and values that a linear layer expands from a latent cache reads that cache instead.

Each head's keys are `latents @ w_k.T` beside a rotary part that all heads share, and its values are `latents @ w_v.T`.
So `w_k` can multiply the one query, and `w_v` the one result, and nothing is expanded.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.latent import latent_attention, latent_limit
from fastpatch.programs.decode.attention import attention
from fastpatch.programs.decode.joins import side_by_side
from fastpatch.programs.decode.trace import Node, Trace, aten, factors_of, stand_in
from fastpatch.programs.decode.views import is_same_view

KIND = "attention"


def _absorbed(trace: Trace, q: Tensor, k: Tensor, v: Tensor, key_mask: Any, scale: float, out: Tensor) -> list[Node]:
    """`out` is [heads, batch, size]. There are no nodes if the attention is of another kind."""
    (batch, heads, keys, value_size), join, product = v.shape, trace.made_by(k, side_by_side), trace.maker_of(v)
    if not (join and product and product.function is aten.mm.default and trace.is_repeatable(product)):
        return []
    if k.shape != join.result.shape or len(join.args[0]) != 2 or q.shape[:3] != (batch, heads, 1):
        return []
    (own, shared), (rows, weight, _) = join.args[0], factors_of(product)
    size = own.shape[3]
    if size + shared.shape[3] != k.shape[3] or product.result.shape != (batch * keys, heads * (size + value_size)):
        return []
    expanded = product.result.view(batch, keys, heads, -1).transpose(1, 2).split([size, value_size], 3)
    if not all(map(is_same_view, (own, v), expanded)) or (heads > 1 and shared.stride(1)) or not rows.is_contiguous():
        return []
    if latent_limit(latents := rows.view(batch, 1, keys, -1), rotary_keys := shared[:, 0, None]):
        return []
    for_keys, for_values = weight.unflatten(0, (heads, -1)).split([size, value_size], 1)
    q_latent, sums = stand_in(q, (heads, batch, rows.shape[1])), stand_in(q, (batch, 1, heads, rows.shape[1]))
    parts = q_latent.transpose(0, 1)[:, None], q[..., size:].transpose(1, 2), latents, rotary_keys
    return [
        Node(aten.bmm.default, (q[:, :, 0, :size].transpose(0, 1), for_keys), [q_latent]),
        Node(latent_attention, (*parts, key_mask, scale), [sums]),
        Node(aten.bmm.out, (sums[:, 0].transpose(0, 1), for_values.mT), outputs=[out], kwargs={"out": out}),
    ]


def apply(trace: Trace) -> None:
    """A patched attention calls our decode attention itself, if its keys and values are of one size."""
    for node in trace.calls_of(attention, decode_attention):
        q, k, v, mask, *extras, scale, softcap = node.args
        if softcap or any(x is not None for x in extras) or (mask is not None and mask.dtype is not torch.bool):
            continue
        key_mask = mask if mask is None or mask.dim() == 2 else mask[:, 0, 0].expand(len(q), -1)
        out = node.result.flatten(1, 2).transpose(0, 1) if q.shape[2] == 1 else None
        if out is not None and (nodes := _absorbed(trace, q, k, v, key_mask, scale, out)):
            trace.replace([node], *nodes)

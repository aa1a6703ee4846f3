"""Attention on keys and values that a linear layer expands from a latent cache reads that cache instead.

Each head's keys are `latents @ w_k.T` beside a rotary part that all heads share, and its values are `latents @ w_v.T`.
So `w_k` can multiply the one query, and `w_v` the one result, and nothing is expanded.
"""

import torch

from fastpatch.ops.attention.latent import latent_attention, latent_limit
from fastpatch.programs.decode.attention import attention
from fastpatch.programs.decode.joins import side_by_side
from fastpatch.programs.decode.trace import Node, Trace, aten, factors_of, stand_in
from fastpatch.programs.decode.views import is_same_view

KIND = "attention"


def _absorbed(trace: Trace, node: Node) -> list[Node]:
    """No nodes if the attention is of another kind."""
    q, k, v, mask, sinks, scale, softcap = node.args
    (batch, heads, queries, _), keys, value_size = q.shape, k.shape[2], v.shape[3]
    join, product = trace.made_by(k, side_by_side), trace.maker_of(v)
    if not (join and product and product.function is aten.mm.default and trace.is_repeatable(product)):
        return []
    if queries > 1 or sinks is not None or softcap or (mask is not None and mask.dtype is not torch.bool):
        return []
    if k.shape != join.result.shape or len(join.args[0]) != 2:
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
    out = node.result[:, :, 0].transpose(0, 1)
    return [
        Node(aten.bmm.default, (q[:, :, 0, :size].transpose(0, 1), for_keys), [q_latent]),
        Node(latent_attention, (*parts, None if mask is None else mask[:, 0, 0].expand(batch, -1), scale), [sums]),
        Node(aten.bmm.out, (sums[:, 0].transpose(0, 1), for_values.mT), outputs=[out], kwargs={"out": out}),
    ]


def apply(trace: Trace) -> None:
    for node in trace.calls_of(attention):
        if nodes := _absorbed(trace, node):
            trace.replace([node], *nodes)

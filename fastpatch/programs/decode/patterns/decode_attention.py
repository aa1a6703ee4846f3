"""Attention on a few queries becomes our decode attention, which reads grouped heads where they are.

Callers repeat those heads for SDPA. Nothing reads that copy afterwards, so it is never made.
"""

import functools

import torch
from torch import Tensor

from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.pages import pages_behind, whole_stand_in
from fastpatch.ops.attention.sdpa import unplanned_sdpa
from fastpatch.programs.decode.attention import are_queries_alike, attention, takes
from fastpatch.programs.decode.trace import Node, Trace, aten, copy_node, stand_in
from fastpatch.programs.decode.views import share_memory

KIND = "attention"


def _unrepeated(trace: Trace, x: Tensor) -> Tensor:
    """The distinct heads of [batch, heads, keys, size]."""
    if pages_behind(x):
        return whole_stand_in(x)
    if (copy := trace.made_by(x, aten.clone.default)) and x.is_contiguous():
        source = copy.args[0]
        if source.dim() == 5 and not source.stride(2) and (len(source), *source.shape[3:]) == (len(x), *x.shape[2:]):
            return source[:, :, 0]
        x = source if source.shape == x.shape and not source.stride(1) else x
    return x if x.stride(1) else x[:, 0, None]  # A slice would keep the stride of 0, and be copied for it.


def _shown_by(bias: Tensor) -> Tensor:
    """Leaves out the keys that lie so far below a row's best that they get no weight. It has no axis of heads."""
    shown = ~(bias < bias.amax(-1, keepdim=True) + torch.finfo(bias.dtype).min / 2)
    return shown if bias.shape[1] == 1 else shown.any(1, keepdim=True)


def _mask_node(trace: Trace, bias: Tensor) -> Node:
    """Layers share the result, unless the bias is about to change."""
    is_changed = any(share_memory([bias], node.changed) for node in trace.nodes)
    function = functools.partial(trace.run.fuse if is_changed else trace.run.derive, _shown_by)
    return Node(function, (bias,), [stand_in(bias, (len(bias), 1, *bias.shape[2:]), torch.bool)], name="shown_by")


def _lowered(trace: Trace, node: Node) -> list[Node]:
    q, k, v, mask, sinks, scale, softcap = node.args
    if not takes(q, k, v, mask, sinks):
        return [Node(unplanned_sdpa, (q, k, v, mask), node.results, kwargs={"scale": scale})]
    (batch, _, queries, size), out, bias, before, after = q.shape, node.result, None, [], []
    if (sources := [_unrepeated(trace, k), _unrepeated(trace, v)])[0].shape == sources[1].shape:
        k, v = sources
    are_alike = are_queries_alike(mask, sinks)
    if mask is not None and mask.dtype is not torch.bool:
        before.append(_mask_node(trace, bias := mask))
        mask = before[-1].result
    if are_alike:
        if queries > 1 and q.shape[1] > 1 and q.stride(1) != queries * q.stride(2):
            before.append(copy_node(q, q := stand_in(q)))
        q, out = q.view(batch, -1, 1, size), out.view(batch, 1, -1, size)
    elif queries > 1:  # Each is a row of its own.
        q, k, v = q.transpose(0, 2), k.expand(queries, -1, -1, -1), v.expand(queries, -1, -1, -1)
        mask, bias = (None if x is None else x.transpose(0, 2) for x in (mask, bias))
        if not (out := out.permute(2, 0, 1, 3)).is_contiguous():
            after.append(copy_node((out := stand_in(out)).permute(1, 2, 0, 3), node.result))
    else:
        out = out.transpose(1, 2)
    key_mask = None if mask is None else mask[:, 0, 0].expand(len(q), k.shape[2])
    bias = None if bias is None else bias.expand(-1, q.shape[1], -1, -1)
    return [*before, Node(decode_attention, (q, k, v, key_mask, bias, sinks, scale, softcap), [out]), *after]


def apply(trace: Trace) -> None:
    for node in trace.calls_of(attention):
        trace.replace([node], *_lowered(trace, node))

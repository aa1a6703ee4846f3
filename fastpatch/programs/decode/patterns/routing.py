"""A router's operators, from its logits to the chosen experts and their weights, share a launch.

Its reductions run on that kernel whatever else does, so a launch that cannot hold them all still gives the same bits.
"""

import math

from torch import Tensor

from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.linear.experts import Products
from fastpatch.ops.linear.routing import MOST_ROWS, MOST_WIDTH, RowOp
from fastpatch.ops.linear.weights import data_of
from fastpatch.ops.pointwise import program
from fastpatch.programs.decode.routing_program import RoutingProgram
from fastpatch.programs.decode.trace import Node, Trace, aten, needed

KIND = "mlp"
_REDUCTIONS = (
    *(aten._softmax.default, aten.sum.dim_IntList, aten.topk.default, aten.max.dim),
    *(aten.gather.default, aten.scatter.value),
)


def _is_small(x: Tensor) -> bool:
    return x.dim() in (2, 3) and x.is_contiguous() and len(x) <= MOST_ROWS and x.numel() <= len(x) * MOST_WIDTH


def _as_row_ops(node: Node) -> list[Node]:
    """No nodes if the kernel does not take the call, which is along the last axis."""
    x, name = node.args[0], node.name
    if not (all(map(_is_small, node.operands)) and program.runs_on(x.device)):
        return []
    if name == "max" or (name == "topk" and all(node.args[3:4])):
        values, index = node.results
        return [Node(RowOp.TOP, (x,), [index]), Node(RowOp.GATHER, (x, index), [values])]
    if name == "sum":
        return [Node(RowOp.SUM, (x,), node.results)]
    if x.dim() != 2 or name == "topk" or (name == "scatter" and math.isnan(node.args[3])):
        return []
    if name == "_softmax":
        return [Node(RowOp.SOFTMAX, (x,), node.results)]
    return [Node(RowOp[name.upper()], (x, *node.args[2:]), node.results)]


def _routers_nodes(trace: Trace, choice: Node) -> dict[int, Node]:
    """By storage, the nodes that lead to `choice` or follow from the same values, and that one launch could compute."""
    candidates = [node for node in trace.nodes if node.is_pointwise or isinstance(node.function, RowOp)]
    candidates = [node for node in candidates if node is choice or trace.is_repeatable(node)]
    values = {x for node in needed(candidates, choice.makes, lambda _: False) for x in node.reads | node.makes}
    for node in candidates:
        values |= node.makes if node.reads & values else set()
    members: dict[int, Node] = {}
    for node in needed(candidates, values, lambda _: False):
        if RoutingProgram(len(choice.result), members).computes(node):
            members[storage_of(node.result)] = node
    return members


def _launch(trace: Trace, choice: Node, experts: Tensor | None) -> None:
    """Has one launch write the result of `choice`, and as many of the router's other results as it can."""
    members = _routers_nodes(trace, choice)
    inner = set(members.values())
    others = [x for key, x in members.items() if key in trace.held or not inner.issuperset(trace.readers_of(x.result))]
    for inlined, wanted in (members, others), (members, []), ({}, []):
        lowered = RoutingProgram(len(choice.result), inlined)
        if lowered.stores(choice, experts):
            stored = [choice, *(node for node in wanted if node is not choice and lowered.stores(node))]
            if trace.replace(stored, Node.of(lowered.routing, "routing", *(node.result for node in stored))):
                return trace.set_nodes(trace.nodes)
    raise AssertionError(f"the routing kernel does not take {choice.function!r}")


def apply(trace: Trace) -> None:
    for node in trace.calls_of(*_REDUCTIONS):
        if row_ops := _as_row_ops(node):
            trace.replace([node], *row_ops)
    if not trace.is_edited:
        return
    trace.set_nodes(trace.nodes)
    for _, products in trace.launches(Products):
        if choice := trace.made_by(products.index, RowOp.TOP):
            experts = data_of(products.weight)
            _launch(trace, choice, experts if trace.run.is_weight(experts) else None)
    while remaining := list(trace.calls_of(*RowOp)):
        _launch(trace, remaining[-1], None)

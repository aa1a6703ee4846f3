"""Tells each launch what it may read, or ask L2 for, while the launches ahead of it still run."""

import itertools

from torch import Tensor

from fastpatch.ops.attention.new_token import NewToken
from fastpatch.ops.linear.experts import Products
from fastpatch.ops.linear.linear import stream_into
from fastpatch.ops.linear.matvec import Matvec
from fastpatch.ops.linear.row_adapters import Adaptation
from fastpatch.ops.linear.weights import data_of
from fastpatch.programs.decode.trace import Node, Trace
from fastpatch.programs.decode.views import is_same_view, share_memory
from fastpatch.programs.templates import tensors_within


def _is_settled(trace: Trace, node: Node, x: Tensor) -> bool:
    """Whether no earlier launch of the run writes it."""
    if trace.maker_of(x) or not trace.run.is_settled(x):
        return False
    return not any(share_memory([x], earlier.changed) for earlier in trace.before(node) if earlier.changed)


def _link_experts(trace: Trace) -> None:
    """The second product of a block knows its experts from the first, which in turn asks for their weights."""
    launches = [launch for _, launch in trace.launches(Products)]
    for first, second in itertools.pairwise(launches):
        if is_same_view(first.index, second.index) and all(map(trace.run.is_weight, tensors_within([second.weight]))):
            second.reads_early = not any(share_memory([second.index], node.changed) for node in trace.nodes)
            if len(first.weight) == len(second.weight):
                first.upcoming = data_of(second.weight)


def apply(trace: Trace) -> None:
    _link_experts(trace)
    for node in trace.calls_of(NewToken.attend):
        token, _, k, v, _, _, sinks = node.args[:7]
        early = k, v, sinks, *(token.rotation.operands[4:] if token.rotation else ())
        is_settled = all(x is None or _is_settled(trace, node, x) for x in early)
        node.kwargs = {"is_settled": is_settled}
    for first, second in itertools.pairwise(trace.nodes):  # Adapters start on their input while their layers run.
        if first.function is stream_into and second.function is Adaptation.run:
            second.args[0].is_input_ready = is_same_view(first.args[1], second.args[0].x)
    for node in trace.calls_of(Matvec.run):
        node.function = trace.run.lookahead.run

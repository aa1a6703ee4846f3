"""Small pointwise operators wait for the first other node that needs one of them, and then share a launch.

A program computes what it needs of the others itself, so only the results that later nodes read are stored.
"""

from collections.abc import Collection

from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.pointwise import program
from fastpatch.programs.decode.pointwise_program import program_for
from fastpatch.programs.decode.trace import Node, Trace

KIND = "activation"
_MOST_NODES = 128  # in one launch, as a program is built by recursion


def _launches(nodes: list[Node], stored: Collection[int]) -> list[Node]:
    """If a program would be too long, each half of the nodes has a launch of its own."""
    inlined = {storage_of(node.result): node for node in nodes}
    due = [node for storage, node in inlined.items() if storage in stored]
    programs = [program_for(node, inlined) for node in due] if len(nodes) <= _MOST_NODES else [None]
    if all(programs):
        return [Node(program.run, (programs,), outputs=[x.result for x in due], name="pointwise")] if due else []
    if len(nodes) == 1:
        return nodes
    first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    return _launches(first, {*stored, *(x for node in second for x in node.reads)}) + _launches(second, stored)


def _must_follow(node: Node, waiting: dict[int, Node]) -> bool:
    """Whether the waiting nodes must be launched first. A program cannot read one's result as another dtype."""
    if node.is_pointwise:
        return any(x.dtype is not maker.result.dtype for x in node.operands if (maker := waiting.get(storage_of(x))))
    return not node.reads.isdisjoint(waiting) or any(map(node.conflicts_with, waiting.values()))


def apply(trace: Trace) -> None:
    last_readers = {storage: place for place, node in enumerate(trace.nodes) for storage in node.reads}
    nodes, waiting = list[Node](), dict[int, Node]()
    for place, node in enumerate(trace.nodes):
        if waiting and _must_follow(node, waiting):
            stored = {x for x in waiting if x in trace.held or last_readers[x] >= place}
            nodes += _launches(list(waiting.values()), stored)
            waiting = {}
        if node.is_pointwise:
            waiting[storage_of(node.result)] = node
        else:
            nodes.append(node)
    trace.set_nodes(nodes + _launches(list(waiting.values()), trace.held))

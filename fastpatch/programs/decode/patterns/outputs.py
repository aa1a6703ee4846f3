"""An operator whose result must lie in given memory writes it there, if it has a form that can, and saves a copy."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.rope import rope_op
from fastpatch.ops.norm.norm_kernel import add_then_norm, norm, norm_then_add
from fastpatch.programs.decode.joins import side_by_side
from fastpatch.programs.decode.trace import CASTS, Node, Trace

_TAKE_OUTPUTS = norm, norm_then_add, add_then_norm, gated_activation, rope_op, side_by_side
_OPTIONS = {"dtype", "layout", "device", "pin_memory"}  # of a new tensor, which an output stands for


@functools.cache
def out_variant(operator: Any) -> tuple[Any, list[str]] | None:
    """With the names of its outputs. One that torch has generated would make the copy itself."""

    def inputs(overload: Any) -> list[Any]:
        return [(x.name, x.type) for x in overload._schema.arguments if not x.is_out and x.name not in _OPTIONS]

    for overload in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads()):
        names = [x.name for x in overload._schema.arguments if x.is_out]
        if names and inputs(overload) == inputs(operator) and torch.Tag.generated not in overload.tags:
            return overload, names
    return None


def _writing(node: Node) -> Node:
    function, args, kwargs, results = node.function, node.args, node.kwargs, tuple(node.results)
    if function in _TAKE_OUTPUTS:
        function, args = function.into, (results, *args)
    elif function in CASTS:
        function, args, kwargs = Tensor.copy_, (*results, *args), {}
    elif isinstance(function, OpOverload) and (variant := out_variant(function)):
        function, kwargs = variant[0], {name: x for name, x in kwargs.items() if name not in _OPTIONS}
        kwargs |= zip(variant[1], results, strict=True)
    else:
        return node
    return Node(function, args, outputs=results, kwargs=kwargs, name=node.name)


def apply(trace: Trace) -> None:
    trace.set_nodes([node if node.makes.isdisjoint(trace.held) else _writing(node) for node in trace.nodes])

"""Products of many rows that no matrix-vector launch has taken run on our linear op, wherever that beats cuBLAS.

A call of it takes in a gate, an activation or a residual add, or else the products that share an input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.linear import MOST_WEIGHTS, NO_ACTIVATION, has_kernel_for, stream_into
from fastpatch.programs.decode.patterns.residual import updates_and_residuals
from fastpatch.programs.decode.trace import PRODUCTS, Node, Trace, aten, factors_of
from fastpatch.programs.decode.views import columns, is_same_view

KIND = "mlp"


class _Product(NamedTuple):
    node: Node
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def _product_of(trace: Trace, y: Any) -> _Product | None:
    """The rows of a linear layer's weight that give `y`, which may be some columns of a merged projection."""
    if not ((node := trace.maker_of(y)) and node.function in PRODUCTS and trace.is_repeatable(node)):
        return None
    x, weight, bias = factors_of(node)
    if len(x) <= matvec.MOST_ADAPTED_ROWS or not (span := columns(y, node.result)) or not is_packed(x):
        return None
    weight, bias = weight[span.start : span.stop], None if bias is None else bias[span.start : span.stop]
    are_weights = all(t is None or (trace.run.is_weight(t) and is_packed(t)) for t in (weight, bias))
    return _Product(node, x, weight, bias) if are_weights else None


def _replace(trace: Trace, nodes: Sequence[Node], products: Sequence[_Product], *epilogue: Any) -> bool:
    """Has one call make the results of these nodes. The `epilogue` is its residual and its activation."""
    x, spare = products[0].x, [None] * (MOST_WEIGHTS - len(products))
    args: Any = x, *(p.weight for p in products), *spare, *(p.bias for p in products), *spare, *epilogue
    if not all(is_same_view(p.x, x) for p in products) or (x.is_cuda and not has_kernel_for(*args)):
        return False
    outputs = tuple(node.result.view(len(x), -1) for node in nodes)
    return trace.replace(nodes, Node(stream_into, (outputs, *args), outputs=outputs, name="linear"))


def _with_epilogue(trace: Trace, node: Node, views: Sequence[Tensor], residual: Tensor | None, activation: int) -> bool:
    products: list[Any] = [_product_of(trace, y) for y in views]
    if not all(products) or not all(trace.is_read_only_by(y, node) for y in views):
        return False
    residual = None if residual is None else residual.view(len(products[0].x), -1)
    return _replace(trace, [node], products, residual, activation)


def apply(trace: Trace) -> None:
    for node in trace.calls_of(gated_activation):
        _with_epilogue(trace, node, [y for y in node.args[:2] if y is not None], None, node.args[2])
    for node in trace.calls_of(aten.add.Tensor) if trace.run.allows("residual") else ():
        for y, residual in updates_and_residuals(trace, node):
            if is_packed(residual) and _with_epilogue(trace, node, [y], residual, NO_ACTIVATION):
                break
    trace.set_nodes(trace.nodes)
    rest = [product for node in trace.calls_of(*PRODUCTS) if (product := _product_of(trace, node.result))]
    while rest:
        group = [product for product in rest if is_same_view(product.x, rest[0].x)][:MOST_WEIGHTS]
        _replace(trace, [product.node for product in group], group, None, NO_ACTIVATION)
        taken = {product.node for product in group}
        rest = [product for product in rest if product.node not in taken]

"""The adapters of layers that have the same input share their launches, with a gate or a residual add after them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.linear import row_adapters
from fastpatch.ops.linear.row_adapters import Adaptation, AdaptedLayer, RowAdapter, adapt
from fastpatch.programs.decode.patterns.residual import updates_and_residuals
from fastpatch.programs.decode.trace import Node, Trace, aten, names_of
from fastpatch.programs.decode.views import is_same_view

KIND = "mlp"


def _replace(trace: Trace, nodes: Sequence[Node], launch: Adaptation) -> bool:
    """The new launch writes only its layers' results, and cannot read them."""
    outs = [layer.out for layer in launch.layers]
    if len(outs) > row_adapters.MOST_LAYERS or sum(len(x.adapters) for x in launch.layers) > row_adapters.MOST_ADAPTERS:
        return False
    made = {storage for node in nodes for storage in node.makes}
    if any(x is not None and storage_of(x) in made for x in (launch.residual, *(x.product for x in launch.layers))):
        return False
    return trace.replace(nodes, Node.of(launch, names_of(nodes), *{storage_of(x): x for x in outs}.values()))


def _have_same_rows(a: Adaptation, b: Adaptation) -> bool:
    choose_alike = a.choices is None if b.choices is None else is_same_view(a.choices, b.choices)
    return choose_alike and is_same_view(a.x, b.x) and not (a.has_epilogue or b.has_epilogue)


def _feeding(trace: Trace, y: Any, reader: Node) -> Node | None:
    """The launch of one layer, with no epilogue, that makes `y` for this reader alone."""
    node = trace.made_by(y, Adaptation.run, until=reader)
    is_plain = node and len(node.args[0].layers) == 1 and not node.args[0].has_epilogue
    return node if is_plain and trace.is_read_only_by(y, reader) else None


def _add_call(trace: Trace, node: Node) -> None:
    """It joins the calls that have adapted other rows of the same layer."""
    y, x, choices, *settings = node.args
    adapter = RowAdapter(*settings)
    launch = Adaptation(x, choices, [AdaptedLayer(y, (adapter,), node.result)])
    if choices is not None and (earlier := _feeding(trace, y, node)) and _have_same_rows(earlier.args[0], launch):
        product, others, _ = earlier.args[0].layers[0]
        both = replace(launch, layers=[AdaptedLayer(product, (*others, adapter), node.result)])
        if all(other.number != adapter.number for other in others) and _replace(trace, [earlier, node], both):
            return
    _replace(trace, [node], launch)


def _add_epilogue(trace: Trace, node: Node, views: Sequence[Tensor], **epilogue: Any) -> bool:
    makers: list[Any] = [_feeding(trace, y, node) for y in views]
    if not all(makers) or len(set(makers)) < len(makers) or not _have_same_rows(makers[0].args[0], makers[-1].args[0]):
        return False
    layers = [maker.args[0].layers[0] for maker in makers]
    layers = [layer._replace(out=node.result.view(layer.out.shape)) for layer in layers]
    return _replace(trace, [*makers, node], replace(makers[0].args[0], layers=layers, **epilogue))


def apply(trace: Trace) -> None:
    for node in trace.calls_of(adapt):
        if not row_adapters.limit(*node.args) and all(map(trace.run.is_weight, node.args[3:5])):
            _add_call(trace, node)
    if not any(trace.calls_of(Adaptation.run)):
        return
    for node in trace.calls_of(gated_activation):
        if all(y is not None and y.is_contiguous() for y in node.args[:2]):
            _add_epilogue(trace, node, node.args[:2], gate=node.args[2])
    for node in trace.calls_of(aten.add.Tensor) if trace.run.allows("residual") else ():
        for update, residual in updates_and_residuals(trace, node):
            if _add_epilogue(trace, node, [update], residual=residual):
                break
    for node, launch in trace.launches(Adaptation):
        for other in (other for other in trace.before(node) if other.function is Adaptation.run):
            both = replace(launch, layers=[*other.args[0].layers, *launch.layers])
            if _have_same_rows(other.args[0], launch) and _replace(trace, [other, node], both):
                break

"""What the patterns share that build a launch of linear layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from fastpatch.ops.core.operands import storage_of, tensors_in
from fastpatch.ops.linear import matvec, weights
from fastpatch.ops.linear.matvec import Layer, Matvec
from fastpatch.ops.linear.weights import Weight
from fastpatch.programs.decode.trace import Node, Trace
from fastpatch.programs.decode.views import columns, is_reshape_of, is_same_view


def is_bias(trace: Trace, x: Tensor, weight: Weight, bias: Any) -> bool:
    return trace.run.is_weight(bias) and bias.shape == (len(weight),) and matvec.takes_operands(x, bias)


def replace_with_layer(trace: Trace, nodes: Sequence[Node], x: Tensor, weight: Weight, bias: Tensor | None) -> bool:
    """Has a launch of one layer make the result of the last of these nodes, if it can. `x` may have any axes."""
    out = nodes[-1].result
    if not (x.is_floating_point() and matvec.takes_weight(x, weight) and trace.run.is_weight(weights.data_of(weight))):
        return False
    if x.dtype is not out.dtype or not out.is_contiguous() or not (bias is None or is_bias(trace, x, weight, bias)):
        return False
    launch = Matvec(x.view(-1, x.shape[-1]), layers=[Layer(weight, bias, out.view(-1, len(weight)))])
    return trace.replace(nodes, Node.of(launch, "matvec", out))


def matvec_of(node: Node | None) -> Matvec | None:
    return node.args[0] if node and node.function is Matvec.run else None


class Linear(NamedTuple):
    """A launch of a single layer, with nothing before or after it."""

    node: Node
    x: Tensor
    layer: Layer

    def extend(self, trace: Trace, reader: Node, **steps: Any) -> None:
        """Has the layer take on the steps that make the result of `reader`."""
        trace.fuse([self.node, reader], Matvec(self.x, layers=[replace(self.layer, **steps)]))


def linear_of(trace: Trace, y: Any) -> Linear | None:
    """The one whose last step gives all of `y`. Only the patterns that come before any epilogue may ask."""
    node = trace.maker_of(y)
    if node and (launch := matvec_of(node)) and is_reshape_of(y, launch.layers[0].last):
        return Linear(node, launch.x, launch.layers[0])
    return None


def joined(a: Matvec, b: Matvec) -> Matvec | None:
    """One launch for the layers of both, of which at most one may have an epilogue."""
    a, b = (b, a) if b.epilogue else (a, b)
    layers = [*a.layers, *b.layers]
    if not is_same_view(a.x, b.x) or b.epilogue or len(layers) > matvec.MOST_LAYERS:
        return None
    is_alike = len({weights.kind_of(layer.weight) for layer in layers}) == 1
    return replace(a, layers=layers) if is_alike else None


def _carve(layers: list[Layer], views: Sequence[Tensor]) -> list[Layer] | None:
    """Layers that compute the same, of which the first have `views` as outputs. It cuts up merged projections."""
    found, rest = [], list(layers)
    for view in views:
        spans = ((layer, columns(view, layer.last)) for layer in rest)
        layer, span = next(((layer, span) for layer, span in spans if span), (None, None))
        if layer is None or span is None:
            return None
        rest.remove(layer)
        found.append(layer if len(span) == len(layer.weight) else layer.part(span.start, span.stop))
        rest += [layer.part(*ends) for ends in ((0, span.start), (span.stop, len(layer.weight))) if ends[0] < ends[1]]
    return found + rest if len(found + rest) <= matvec.MOST_LAYERS else None


def add_epilogue(trace: Trace, node: Node, epilogue: int, views: Sequence[Tensor], **settings: Any) -> bool:
    """Has the launches that make `views` become one, whose epilogue makes the results of `node` from them."""
    makers: list[Any] = list(dict.fromkeys(map(trace.maker_of, views)))
    launches: list[Any] = list(map(matvec_of, makers))
    if not all(launches) or any(x.epilogue for x in launches):
        return False
    launch, operands = launches[0] if len(launches) == 1 else joined(*launches), tensors_in(settings.values())
    if not launch or any(storage_of(x) in maker.makes for x in operands for maker in makers):
        return False
    layers = _carve(launch.layers, views) if matvec.takes_operands(launch.x, *operands) else None
    if not layers or (epilogue == matvec.GATE and len(layers) > 2):
        return False
    if any(len(layer.weight) % settings.get("head_size", 1) for layer in layers):
        return False
    for number, result in enumerate(node.results):
        layers[number] = replace(layers[number], result=result.view(layers[number].out.shape))
    return trace.fuse([*makers, node], replace(launch, layers=layers, epilogue=epilogue, **settings))

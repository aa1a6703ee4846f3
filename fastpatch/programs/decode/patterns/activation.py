"""An activation, alone or as a gate, becomes our op, which joins the linear layers before it if it can.

The op has the epilogue's bits, so it does not matter which layers happen to share a launch.
"""

from typing import Any

from torch import Tensor

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec
from fastpatch.ops.linear.row_adapters import adapt
from fastpatch.programs.decode.matvecs import add_epilogue
from fastpatch.programs.decode.pointwise_shapes import is_row_major
from fastpatch.programs.decode.trace import PRODUCTS, Node, Trace, aten

KIND = "mlp"
ACTIVATIONS = aten.silu.default, aten.relu.default, aten.gelu.default, gated_activation


def activation_of(node: Node | None) -> int | None:
    """The kind of activation that a call of one of `ACTIVATIONS` applies to its first argument, unless it is a gate."""
    if node is None or not is_plain_float(node.args[0]):
        return None
    if node.function is gated_activation:
        return node.args[2] if node.args[1] is None else None
    if node.function is aten.gelu.default:
        return GELU if node.kwargs.get("approximate", "none") == "none" else GELU_TANH
    return SILU if node.function is aten.silu.default else RELU


def _as_gate(trace: Trace, node: Node, activated: Any, up: Any) -> bool:
    """A small SiLU is left to the pointwise programs, unless it is on its way from linear layers."""
    maker = trace.made_by(activated, *ACTIVATIONS)
    if not (maker and isinstance(up, Tensor) and is_row_major(up)) or (kind := activation_of(maker)) is None:
        return False
    gate = maker.args[0]
    if not (gate.shape, gate.dtype) == (activated.shape, activated.dtype) == (up.shape, up.dtype):
        return False
    sources = map(trace.maker_of, (gate, up))
    if maker.is_pointwise and not all(x and x.function in (Matvec.run, adapt, *PRODUCTS) for x in sources):
        return False
    return node.result.is_contiguous() and trace.replace([node], Node(gated_activation, (gate, up, kind), node.results))


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.mul.Tensor):
        if not _as_gate(trace, node, *node.args):
            _as_gate(trace, node, *node.args[::-1])
    trace.set_nodes(trace.nodes)
    for node in trace.calls_of(*ACTIVATIONS[:-1]):
        if not node.is_pointwise and (kind := activation_of(node)) is not None:
            trace.replace([node], Node(gated_activation, (node.args[0], None, kind), node.results))
    for node in trace.calls_of(gated_activation):
        gate, up, kind = node.args
        epilogue, views = (matvec.ACTIVATE, [gate]) if up is None else (matvec.GATE, [gate, up])
        add_epilogue(trace, node, epilogue, views, activation=kind)

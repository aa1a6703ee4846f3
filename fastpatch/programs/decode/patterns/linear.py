"""A product of a few rows with a weight becomes a launch of one linear layer, which later patterns extend."""

from torch import Tensor

from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.linear import NO_ACTIVATION, has_kernel_for
from fastpatch.ops.linear.row_adapters import adapt
from fastpatch.programs.decode.matvecs import replace_with_layer
from fastpatch.programs.decode.trace import PRODUCTS, Node, Trace, factors_of

KIND = "mlp"


def _is_for_many_rows(trace: Trace, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Adapters can run beside the linear op, where a matrix-vector launch leaves them no registers."""
    if len(x) <= matvec.MOST_ADAPTED_ROWS or not weight.is_contiguous():
        return False
    is_adapted = any(reader.function is adapt for reader in trace.readers_of(node.result))
    operands = x, weight, None, None, bias, None, None, None, NO_ACTIVATION
    return is_adapted and (not x.is_cuda or has_kernel_for(*operands))


def apply(trace: Trace) -> None:
    for node in trace.calls_of(*PRODUCTS):
        if not _is_for_many_rows(trace, node, *(factors := factors_of(node))):
            replace_with_layer(trace, [node], *factors)

"""A residual add joins the linear layer before it. If layers make both addends, the later one takes it."""

from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.matvecs import add_epilogue, matvec_of
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import are_alike

KIND = "residual"


def _join(trace: Trace, node: Node) -> None:
    addends = {trace.maker_of(out): (out, residual) for out, residual in (node.args, node.args[::-1])}
    for maker in trace.before(node):
        if maker in addends and (launch := matvec_of(maker)) and node.result.numel() % len(launch.x) == 0:
            out, residual = addends[maker]
            if add_epilogue(trace, node, matvec.ADD, [out], residual=residual.view(len(launch.x), -1)):
                return


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.add.Tensor):
        if are_alike(*node.args):
            _join(trace, node)

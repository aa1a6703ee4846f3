"""A residual add joins the linear layer before it."""

from collections.abc import Iterator

from torch import Tensor

from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.matvecs import add_epilogue, matvec_of
from fastpatch.programs.decode.trace import Node, Trace, aten
from fastpatch.programs.decode.views import are_alike

KIND = "residual"


def updates_and_residuals(trace: Trace, add: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The ways to read an add as the update that a node makes, plus a residual. The later node comes first.

    If a pointwise node makes the later addend, as LoRA's scale does, its program can add at no cost.
    """
    addends = {trace.maker_of(x): (x, y) for x, y in (add.args, add.args[::-1])}
    for node in trace.before(add) if len(addends) == 2 and are_alike(*add.args) else ():
        if node in addends:
            if node.is_pointwise:
                return
            yield addends[node]


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.add.Tensor):
        for update, residual in updates_and_residuals(trace, node):
            rows = len(launch.x) if (launch := matvec_of(trace.maker_of(update))) else 0
            fits = rows and residual.numel() % rows == 0
            if fits and add_epilogue(trace, node, matvec.ADD, [update], residual=residual.view(rows, -1)):
                break

"""A residual add joins the linear layer before it."""

from torch import Tensor

from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.matvecs import add_epilogue, matvec_of
from fastpatch.programs.decode.trace import Trace, aten

KIND = "residual"


def apply(trace: Trace) -> None:
    for node in trace.calls_of(aten.add.Tensor):
        if not all(isinstance(x, Tensor) and x.shape == node.result.shape and x.is_contiguous() for x in node.args):
            continue
        # If layers make both addends, the later one takes the add, so that neither has to move.
        makers = [(maker, x, y) for x, y in (node.args, node.args[::-1]) if matvec_of(maker := trace.maker_of(x))]
        for maker, out, residual in sorted(makers, key=lambda found: -trace.nodes.index(found[0])):  # type: ignore[arg-type]
            rows = len(maker.args[0].x)  # type: ignore[union-attr]
            if out.numel() % rows == 0 and add_epilogue(
                trace, node, matvec.ADD, [out], residual=residual.view(rows, -1)
            ):
                break

"""Linear layers that have the same input share a launch."""

from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Matvec
from fastpatch.programs.decode.matvecs import joined, matvec_of
from fastpatch.programs.decode.trace import Trace

KIND = "mlp"


def apply(trace: Trace) -> None:
    """A launch with an epilogue takes in only its neighbour, as a more distant layer may yet want one of its own."""
    for node, launch in trace.launches(Matvec):
        earlier = (other for other in trace.before(node) if matvec_of(other))
        for distance, other in enumerate(earlier):
            both = joined(other.args[0], launch)
            if not both or both.epilogue == matvec.GATE or (both.epilogue and distance) or node.reads & other.makes:
                continue
            if trace.fuse([other, node], both):
                break

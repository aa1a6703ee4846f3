"""A single token on the CPU gains nothing from our ops, and would feel the Python around them."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from fastpatch.graphs import recording
from fastpatch.programs.decode import tracer


def is_cpu_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Goes by a forward's first argument. A step that is traced to be printed takes the ops that it would on a GPU."""
    x = args[0] if args else next(iter(kwargs.values()), None)
    if type(x) is not Tensor or not x.is_cpu or "cpu" in recording.DEVICE_TYPES:
        return False
    return x.dim() > 1 and not x.is_nested and not is_compiling() and x.shape[1] == 1 and not tracer.is_running()

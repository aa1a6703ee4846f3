"""Which calls wait for the host. There a patch that takes more Python than stock's code is a loss."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling, is_dynamo_compiling

from fastpatch.ops.core.dispatch import is_intercepted

# Tokens times the square of the width, to which a layer's time on the GPU is proportional. From this size an H100 takes
# longer for a layer than even a slow host takes to queue it: 29,000 tokens in bert-base, and 1024 in Llama 8B.
LEAST_WORK = 2**34
_is_forced = ContextVar("fastpatch_fuses_small_calls", default=False)


def is_small_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Goes by a forward's first argument. A call that is being recorded is never small, as its replays need no host."""
    x = args[0] if args else next(iter(kwargs.values()), None)
    # These are the cheapest tests of their kind: this function is nearly all that a small call pays for a patch.
    if type(x) is not Tensor or is_dynamo_compiling() or _get_tracing_state() or x.is_nested or not (shape := x.shape):
        return False
    is_recorded = _len_torch_dispatch_stack() and is_intercepted()
    return shape.numel() * shape[-1] < LEAST_WORK and not (is_recorded or _is_forced.get())


def runs_as_recorded() -> bool:
    """Whether this call is being recorded, or must choose the kernels of one that is, so as to give the same bits."""
    return not is_compiling() and (is_intercepted() or _is_forced.get())


def is_cpu_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a forward got a single token on the CPU, where a fusion saves nothing and its bookkeeping shows."""
    x = args[0] if args else next(iter(kwargs.values()), None)
    is_step = type(x) is Tensor and x.is_cpu and x.dim() > 1 and not x.is_nested and x.shape[1] == 1
    return is_step and not (is_compiling() or runs_as_recorded())


@contextlib.contextmanager
def fusing_small_calls() -> Iterator[None]:
    """For a call that must compute what large and recorded calls do."""
    token = _is_forced.set(True)
    try:
        yield
    finally:
        _is_forced.reset(token)

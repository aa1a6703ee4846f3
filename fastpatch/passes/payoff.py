"""Whether a graph is worth having. It saves only the time in which the GPU waits for the host."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from fastpatch.graphs import pool
from fastpatch.graphs.failures import NotNow

Result = TypeVar("Result")
LEAST_HOST_SHARE = 0.8  # of an eager call's time that passes before its last launch
MOST_REPLAY_SHARE = 0.9  # of an eager call's time that a replay may take
_NO_GAIN = "the GPU is its limit, not the host"  # for now: other work may have been sharing it


class _SlowReplay(NotNow):
    first_wait = 1024  # another try takes a recording


class Timing(NamedTuple):
    host: float  # seconds until the function returned
    whole: float  # and until the GPU was done


def timed(function: Callable[[], Result], device: torch.device) -> tuple[Result, Timing]:
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = function()
    host = time.perf_counter() - start
    wait()
    return result, Timing(host, time.perf_counter() - start)


def require_host_bound(eager: Timing) -> None:
    if eager.host < LEAST_HOST_SHARE * eager.whole:
        raise NotNow(_NO_GAIN)


def require_faster(replay: Timing, eager: Timing) -> None:
    """The host of a call that waits for the GPU, or fills its queue, only looks like the limit."""
    if replay.whole > MOST_REPLAY_SHARE * eager.whole:
        raise _SlowReplay(_NO_GAIN)


def require_within_budget(device: torch.device, nbytes: int, previous_call: int) -> None:
    """Beside the graphs that were used since its previous call. To push those out would have them push it out."""
    nbytes += pool.bytes_used_since(device, previous_call)
    if nbytes > pool.budget(device, nbytes):
        raise NotNow("its graph would not fit in the memory that graphs may keep")

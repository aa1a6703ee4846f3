"""Whether a graph is worth having. It saves only the time in which the GPU waits for the host."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from fastpatch.graphs.failures import NotNow

Result = TypeVar("Result")
_LEAST_HOST_SHARE = 0.8  # of an eager call's time that passes before its last launch
_MOST_REPLAY_SHARE = 0.9  # of an eager call's time that a replay may take
NO_GAIN = "the GPU is its limit, not the host"  # for now: other work may have been sharing it

clock = time.perf_counter


@dataclass
class CaptureBudget:
    """What the recordings for one use of a model have cost, and what their replays have saved, in seconds."""

    recordings: int = 0
    spent: float = 0.0  # on recording and checking, also where no graph came of it
    saved: float = 0.0

    @property
    def debt(self) -> float:
        """The time that has been spent and not yet won back."""
        return max(self.spent - self.saved, 0.0)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Counts the time inside once, also if a part of it is spent in this way too."""
        start, spent = clock(), self.spent
        try:
            yield
        finally:
            self.spent = max(self.spent, spent + clock() - start)


class Timing(NamedTuple):
    host: float  # seconds until the function returned
    backlog: float  # and from then until the GPU was done


def timed(function: Callable[[], Result], device: torch.device) -> tuple[Result, Timing]:
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = clock()
    result = function()
    returned = clock()
    wait()
    return result, Timing(returned - start, clock() - returned)


def replay_seconds(replay: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result of a replay, and the time until the GPU has finished it."""
    result, timing = timed(replay, device)
    return result, sum(timing)


def is_host_bound(eager: Timing) -> bool:
    return eager.host >= _LEAST_HOST_SHARE * sum(eager)


def require_host_bound(eager: Timing) -> None:
    if not is_host_bound(eager):
        raise NotNow(NO_GAIN)


def require_faster(replay: float, eager: float) -> None:
    """The host of a call that waits for the GPU, or fills its queue, only looks like the limit."""
    if replay > _MOST_REPLAY_SHARE * eager:
        raise NotNow(NO_GAIN)

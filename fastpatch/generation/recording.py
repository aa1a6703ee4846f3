"""Records a function as a CUDA graph, and cleans up after one that cannot be."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good: cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


def _capture(function: Callable[[], Tensor], device: torch.device, pool: Any) -> Replay:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return Replay(graph, function())
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator routing to the pool of a capture that CUDA refused.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            raise


def record(
    function: Callable[[], Tensor], device: torch.device, beside: Replay | None, warm_up: Callable[[], Any]
) -> Replay:
    """The graph shares its scratch memory with `beside`, so a result lasts only until either is replayed.

    `warm_up` does what `function` does: libraries set themselves up for a stream on first use, which a capture forbids.
    """
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            warm_up()
            try:
                return _capture(function, device, beside.graph.pool() if beside else torch.cuda.graph_pool_handle())
            except BaseException:
                # Only a capture that ends well takes torch's RNG out of capture mode.
                _capture(lambda: torch.zeros(1, device=device), device, torch.cuda.graph_pool_handle())
                raise
    finally:
        current.wait_stream(side)

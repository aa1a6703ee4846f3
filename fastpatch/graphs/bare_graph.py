"""A CUDA graph that leaves torch's random generator alone, for work that draws no random numbers.

Before version 2.12, torch's own graph marks the GPU's generator as capturing, and a draw in any other thread then
raises. This one has the same three methods, and takes its memory from the same kind of pool.
"""

import weakref
from collections.abc import Callable

import torch

from fastpatch.ops.core.library import kernels


class BareGraph:
    """Only the capturing thread allocates from the pool, so autograd must run in that thread too."""

    _launch: Callable[[int], None]  # takes a stream

    def __init__(self, device: torch.device) -> None:
        self._index = device.index

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def capture_begin(self, pool: tuple[int, int], capture_error_mode: str) -> None:
        assert capture_error_mode == "thread_local"
        self._pool = pool
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, pool)
        kernels.begin_capture(self._index, self._stream())

    def capture_end(self) -> None:
        """As with torch's graph, a failure leaves the allocator routing to the pool."""
        self._launch = kernels.end_capture(self._index, self._stream())
        torch._C._cuda_endAllocateToPool(self._index, self._pool)
        weakref.finalize(self, torch._C._cuda_releasePool, self._index, self._pool).atexit = False

    def replay(self) -> None:
        self._launch(self._stream())

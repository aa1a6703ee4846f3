"""The CUDA side of a capture: its stream, cuBLAS's workspace, torch's RNG, and the order of replays."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from fastpatch.graphs import other_threads
from fastpatch.graphs.bare_graph import BareGraph
from fastpatch.graphs.failures import NotNow, is_interruption, summary
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.ops.core.library import device_problem
from fastpatch.ops.core.operands import unowned

DEVICE_TYPES = ("cuda",)
_RARE_PRIORITY = -2  # torch hands out the same 32 streams of a priority to everyone, and few ask for this one
_CAPTURES_LOCK_THE_GENERATOR = torch.__version__ < "2.12"  # Since then, each capture has its own random state.

CudaGraph = torch.cuda.CUDAGraph | BareGraph

_capturing = threading.Lock()
_retired: list[CudaGraph] = []  # CUDA forbids destroying a graph during a capture
# Held to draw random numbers on a GPU: a capture swaps the generator's state for a moment.
random_draws = threading.RLock()


class Recording(Protocol):
    def replay(self) -> None: ...


def _segments_of(pool: tuple[int, int]) -> list[range]:
    # torch's snapshot drops a reference to each number that it does not own (pytorch/pytorch#196366). Past 256 pools
    # they are heap objects, which would be freed while in use. Where torch is mended, this only keeps them alive.
    for number in pool:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
    return [range(x["address"], x["address"] + x["total_size"]) for x in torch.cuda.memory_snapshot(pool)]


class SharedMemory:
    """The pool from which one or more graphs take their results and scratch memory."""

    def __init__(self) -> None:
        self.pool: tuple[int, int] | None = None
        self.nbytes = 0
        self._first: Recording | None = None  # torch ends a pool with its last graph
        self._segments: list[range] = []

    def add(self, recording: Recording, pool: tuple[int, int]) -> None:
        self.pool, self._first = pool, self._first or recording
        self._segments = _segments_of(pool)
        self.nbytes = sum(map(len, self._segments))

    def holds(self, storage: torch.UntypedStorage) -> bool:
        address = storage.data_ptr()
        return any(address in segment for segment in self._segments)

    def disowned(self, x: Any) -> Any:
        """An alias of a tensor that leaves its memory in the pool free for the next capture. Other values pass."""
        if not isinstance(x, torch.Tensor):
            return x
        return unowned(x) if self.holds(x.untyped_storage()) else x.detach()


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """The current stream, unless that is the default one, whose handle is null. Making a Stream takes far longer."""
    is_other = device.type == "cuda" and torch._C._cuda_getCurrentRawStream(device.index)
    return torch.cuda.current_stream(device) if is_other else None


class _Device:
    """What all graphs of a GPU share. They share cuBLAS's workspace too, so their replays never overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.default_stream = device, torch.cuda.default_stream(device)
        self.capture_stream = torch.cuda.Stream(device, priority=_RARE_PRIORITY)
        self.has_dead_pools = False
        self._workspaces = torch.cuda.MemPool()
        self._order = threading.Lock()
        self._last_stream, self._last_replay = self.default_stream, torch.cuda.Event()

    def reserve_workspace(self, dtype: torch.dtype) -> None:
        """torch frees cuBLAS's workspaces at will. Taken from a pool that we keep, the memory stays ours.

        `dtype` is one that the model computes in: cuBLAS takes a tenth of a second to set itself up for another.
        """
        x, out = torch.empty(2, 16, 16, dtype=dtype, device=self.device)
        with torch.cuda.use_mem_pool(self._workspaces, self.device), torch.autocast("cuda", enabled=False):
            torch.cuda.current_blas_handle()
            torch.addmm(x[0], x, x, out=out)  # cuBLASLt may have its own

    def replay(self, graph: CudaGraph) -> None:
        stream = side_stream(self.device) or self.default_stream
        with self._order:
            if stream is not self._last_stream and stream != self._last_stream:
                if self._last_stream == self.default_stream:
                    self._last_replay.record(self.default_stream)
                stream.wait_event(self._last_replay)
                self._last_stream = stream
            graph.replay()
            if stream is not self.default_stream:  # later it may be gone, or capturing
                self._last_replay.record(stream)


_device = functools.cache(_Device)


class _CudaRecording:
    def __init__(self, graph: CudaGraph, shared: _Device, spare: torch.Generator | None) -> None:
        """`spare` is what the graph draws from, if that is not the default generator."""
        self._graph, self._shared, self._spare = graph, shared, spare

    def replay(self) -> None:
        if self._spare is None:
            return self._shared.replay(self._graph)
        generator = generator_of(self._shared.device)
        with random_draws:
            self._spare.set_state(generator.get_state())
            self._shared.replay(self._graph)
            generator.set_state(self._spare.get_state())

    def __del__(self, retired: list[CudaGraph] = _retired, lock: Any = _capturing) -> None:
        """The defaults outlive the module's globals at exit."""
        retired.append(vars(self).pop("_graph"))
        self._shared.has_dead_pools = True
        if lock.acquire(blocking=False):
            try:
                retired.clear()
            finally:
                lock.release()


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def drawing_again(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    """Draws inside begin at this state of the device's generator, and leave no trace. No other generator is touched."""
    generator = generator_of(device)
    if device.type == "cuda":
        with _drawing_from(torch.Generator(device).set_state(state), device):
            yield
        return
    real = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(real)


@contextlib.contextmanager
def _drawing_from(spare: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Inside, the default generator has the state of the spare one, if one is given."""
    if spare is None:
        yield
        return
    generator = generator_of(device)
    with random_draws:
        real = generator.graphsafe_get_state()
        generator.graphsafe_set_state(spare)
        try:
            yield
        finally:
            generator.graphsafe_set_state(real)


@contextlib.contextmanager
def _undisturbed(*, locks_generator: bool) -> Iterator[None]:
    """A thread that is held back in a dropout must not have the lock for random draws, so that is taken first."""
    functions = other_threads.DEVICE_CALLS + (other_threads.DROPOUTS if locks_generator else ())
    with random_draws if locks_generator else contextlib.nullcontext(), other_threads.holding_back(functions):
        yield


def _new_graph(device: torch.device, *, draws: bool) -> tuple[CudaGraph, torch.Generator | None]:
    """Where torch's graph would lock the default generator's state, it comes with a spare state to lock instead."""
    if not _CAPTURES_LOCK_THE_GENERATOR:
        return torch.cuda.CUDAGraph(), None
    if not (draws or device_problem(device.index)):
        return BareGraph(device), None
    spare = torch.Generator(device)
    spare.seed()
    return torch.cuda.CUDAGraph(), spare


def _end(graph: CudaGraph, device: torch.device, pool: tuple[int, int], cause: Exception | None) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:
        # torch leaves its allocator routing to the pool of a capture that CUDA refused.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        if cause is None or not is_interruption(cause):
            raise NotNow(f"CUDA refused the capture ({summary(cause or error)})") from None


@contextlib.contextmanager
def using_capture_stream(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """For eager work on the stream of the captures, as autograd does for the nodes that a capture has made."""
    if device.type != "cuda":
        yield
        return
    with _capturing, torch.cuda.device(device):
        shared = _device(device)
        with torch.cuda.stream(shared.capture_stream):
            shared.reserve_workspace(dtype)
        yield


def device_obstacle(device: torch.device) -> str | None:
    """Why nothing on this device can be recorded, if that is so."""
    if device.type not in DEVICE_TYPES:
        return f"the model is on {device.type}, not on a CUDA GPU"
    if device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
        return f"torch's allocator is {torch.cuda.get_allocator_backend()}, which keeps no memory pool for a graph"
    return None


def record(
    function: Callable[[], None], device: torch.device, draws: bool, memory: SharedMemory, dtype: torch.dtype
) -> Recording:
    """Captures what `function` launches, and runs none of it. It must have run before, in this thread.

    With `draws`, each replay continues the device's random stream, as an eager run would.
    """
    with _capturing, torch.cuda.device(device):
        shared = _device(device)
        _retired.clear()
        if shared.has_dead_pools:  # torch keeps them reserved, and never uses them again
            shared.has_dead_pools = False
            torch.cuda.empty_cache()
        graph, spare = _new_graph(device, draws=draws)
        pool, cause = memory.pool or torch.cuda.graph_pool_handle(), None
        undisturbed = _undisturbed(locks_generator=draws and spare is not None)
        # A collection might destroy someone's graph, which would end the capture.
        with torch.cuda.stream(shared.capture_stream), without_garbage_collection(), undisturbed:
            shared.reserve_workspace(dtype)
            try:
                with _drawing_from(spare, device):
                    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
                with _drawing_from(spare if draws else None, device):
                    function()
            except Exception as error:
                cause, shared.has_dead_pools = error, True
                raise
            finally:
                _end(graph, device, pool, cause)
        recording = _CudaRecording(graph, shared, spare if draws else None)
        memory.add(recording, pool)
        return recording

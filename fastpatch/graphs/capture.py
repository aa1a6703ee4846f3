"""A function over static tensors, recorded once and replayed."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpatch.graphs import recording
from fastpatch.graphs.failures import NotNow, explained
from fastpatch.graphs.footprint import Footprint
from fastpatch.graphs.host_reads import HostReads, NoDraws, Noted
from fastpatch.ops.core.operands import storage_of
from fastpatch.programs.decode import tracer

Result = TypeVar("Result")
Mode = Callable[[], AbstractContextManager[Any]]


class ConditionFailed(NotNow):
    """A replay would have taken another branch than the recorded one. What it wrote has been put back."""


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off. A graph has it built in, so it belongs in the graph's key."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextlib.contextmanager
def capture_context(device: torch.device) -> Iterator[None]:
    """What is made here serves later calls too, so it is not an inference tensor, or a cast that autocast caches."""
    kind = device.type
    casts = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)
    # A backward pass in autograd's own thread would take another cuBLAS workspace.
    in_this_thread = torch.autograd.set_multithreading_enabled
    with explained(), torch.inference_mode(False), torch.no_grad(), in_this_thread(False), casts:
        torch.clear_autocast_cache()  # for code that turns the cache on again
        yield


def trial(
    function: Callable[[], Result],
    device: torch.device,
    mode: Mode = contextlib.nullcontext,
    noted: Noted | None = None,
    draws: bool = False,
) -> Result:
    """Runs `function` eagerly, then undoes its changes in place. Raises NotReplayable for what no graph can hold."""
    return _undone(function, device, mode, HostReads(device, noted or Noted(), is_capturing=False, draws=draws))


def reference(function: Callable[[], Result], device: torch.device, mode: Mode, draws: bool = False) -> Result:
    """Like `trial`, for a function that will not be recorded, and so may wait for the GPU."""
    return _undone(function, device, mode, NoDraws(device if draws else None))


def _undone(function: Callable[[], Result], device: torch.device, mode: Mode, reads: NoDraws) -> Result:
    with capture_context(device), mode(), reads.watching_literals(), Footprint(reads, undoes=True):
        result = function()
        tracer.launch_all()  # This and the copy come before the undoing, as the result may be a view of state.
        with torch._C._DisableTorchDispatch():
            return tree_map_only(Tensor, Tensor.clone, result)


class Graph(Generic[Result]):
    """Records `function`, which takes its inputs from tensors that the caller keeps and refills.

    Recording changes none of them, and raises NotReplayable if it cannot be done. `mode` is entered around the
    function, to fuse its operators. The graph keeps alive all memory that it touches, but for the storages in
    `borrowed`, which the caller guards. It must not be replayed by two threads at once.

    A trial of the function must come first, as libraries set themselves up on first use, which a capture forbids.
    A caller that has made it gives what it `noted`. With `draws`, the function may draw random numbers on the device.
    Graphs that are given the same `memory` must run one at a time, and each may overwrite the others' results.
    `precision` is a dtype in which the function computes.
    """

    def __init__(
        self,
        function: Callable[[], Result],
        device: torch.device,
        noted: Noted | None = None,
        *,
        mode: Mode = contextlib.nullcontext,
        borrowed: Collection[int] = (),
        draws: bool = False,
        memory: recording.SharedMemory | None = None,
        precision: torch.dtype = torch.float32,
    ) -> None:
        self._memory = memory or recording.SharedMemory()
        self._noted = noted or Noted()  # its constants are the graph's
        if noted is None:
            trial(function, device, mode, self._noted, draws)
        reads = HostReads(device, self._noted, is_capturing=True, draws=draws)
        footprint = Footprint(reads, undoes=False)
        self._holds: Tensor | None = None

        def run() -> None:
            with mode(), reads.watching_literals(), footprint:
                self.result = function()
            if reads.conditions:
                self._holds = torch.stack([holds for _, holds in reads.conditions])

        with capture_context(device):
            self._recording = recording.record(run, device, draws, self._memory, precision)
        self._condition_reasons = [reason for reason, _ in reads.conditions]
        self._host_draws = reads.host_draws
        self._kept = [x for key, x in footprint.storages.items() if key not in borrowed and not self._memory.holds(x)]
        self.storages = frozenset(footprint.storages)
        self.written, self.table_sizes = footprint.written, frozenset(footprint.table_sizes)

    @property
    def nbytes(self) -> int:
        """Of its results and scratch memory."""
        return self._memory.nbytes

    @property
    def has_conditions(self) -> bool:
        """If so, a replay waits for the GPU, and may raise ConditionFailed."""
        return self._holds is not None

    def replay(self, then: Callable[[Result], Any] = lambda result: result) -> Any:
        """Gives `then` of the result, which lasts until the next replay. `then` runs while the GPU is still busy."""
        if self._holds is None:
            self._recording.replay()
            outcome = then(self.result)
        else:
            with self.undone() as keep:
                self._recording.replay()
                outcome = then(self.result)
                if not all(holds := self._holds.tolist()):
                    raise ConditionFailed(self._condition_reasons[holds.index(False)])
                keep()
        for draw in self._host_draws:
            draw()
        return outcome

    def trial(self, check: Callable[[], None] = lambda: None) -> Result:
        """A copy of a replay's result, with its changes in place undone. `check` sees them before that."""
        draws, self._host_draws = self._host_draws, []
        try:
            with self.undone():
                result = tree_map_only(Tensor, Tensor.clone, self.replay())
                check()
                return result
        finally:
            self._host_draws = draws

    @contextlib.contextmanager
    def undone(self, storages: Collection[int] | None = None) -> Iterator[Callable[[], None]]:
        """Puts back what the graph changes, in these storages or in any, unless the function given is called."""
        written = [x for x in self.written if storages is None or storage_of(x) in storages]
        originals = [x.clone() for x in written]
        try:
            yield originals.clear
        finally:
            for x, original in zip(written, originals, strict=False):
                x.copy_(original)

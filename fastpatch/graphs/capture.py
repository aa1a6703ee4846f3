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

Result = TypeVar("Result")
Mode = Callable[[], AbstractContextManager[Any]]


class ConditionFailed(NotNow):
    """A replay would have taken another branch than the recorded one. What it wrote has been put back."""


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off. A graph has it built in, so it belongs in the graph's key."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextlib.contextmanager
def for_any_call(device: torch.device) -> Iterator[None]:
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
    with for_any_call(device), mode(), reads.watching_literals(), Footprint(reads, undoes=True):
        return tree_map_only(Tensor, Tensor.clone, function())  # before the undoing, in case it is a view of state


class Graph(Generic[Result]):
    """Records `function`, which takes its inputs from tensors that the caller keeps and refills.

    Recording changes none of them, and raises NotReplayable if it cannot be done. `mode` is entered around the
    function, to fuse its operators. The graph keeps alive all memory that it touches, but for the storages in
    `borrowed`, which the caller guards. It must not be replayed by two threads at once.

    `warm_up` is run before the capture in place of `function`, which, like a backward pass, may run only once. With
    `draws`, both may draw random numbers on the device, and recording and trials move that stream too. Graphs that are
    given the same `memory` must run one at a time, and each may overwrite the others' results.
    """

    def __init__(
        self,
        function: Callable[[], Result],
        device: torch.device,
        *,
        mode: Mode = contextlib.nullcontext,
        warm_up_mode: Mode | None = None,
        borrowed: Collection[int] = (),
        warm_up: Callable[[], Result] | None = None,
        draws: bool = False,
        memory: recording.SharedMemory | None = None,
    ) -> None:
        self._memory = memory or recording.SharedMemory()
        self._noted = Noted()  # its constants are the graph's
        # Libraries set themselves up on first use, which a capture forbids.
        self._eager_result = trial(warm_up or function, device, warm_up_mode or mode, self._noted, draws)
        reads = HostReads(device, self._noted, is_capturing=True, draws=draws)
        footprint = Footprint(reads, undoes=False)
        self._holds: Tensor | None = None

        def run() -> None:
            with mode(), reads.watching_literals(), footprint:
                self.result = function()
            if reads.conditions:
                self._holds = torch.stack([holds for _, holds in reads.conditions])

        with for_any_call(device):
            self._recording = recording.record(run, device, draws, self._memory)
        self._condition_lines = [line for line, _ in reads.conditions]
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

    def take_eager_result(self) -> Result:
        """What the run before the capture gave. It is given once, and then freed."""
        return vars(self).pop("_eager_result")

    def replay(self) -> Result:
        """The result lasts until the next replay."""
        if self._holds is None:
            self._recording.replay()
        else:
            with self.undone() as keep:
                self._recording.replay()
                if not all(holds := self._holds.tolist()):
                    raise ConditionFailed(f"it reads a changing value at {self._condition_lines[holds.index(False)]}")
                keep()
        for draw in self._host_draws:
            draw()
        return self.result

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
    def undone(self) -> Iterator[Callable[[], None]]:
        """Puts back all that the graph changes in place, unless the function that it gives is called."""
        originals = [x.clone() for x in self.written]
        try:
            yield originals.clear
        finally:
            for x, original in zip(self.written, originals, strict=False):
                x.copy_(original)

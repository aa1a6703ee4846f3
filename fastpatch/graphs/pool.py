"""All idle graphs of a process, under one memory budget for each device. A caller leases one, and gives it back."""

import itertools
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fastpatch.graphs.failures import NotNow, NotReplayable

MOST_IDLE = 32  # of one shelf
IDLE_SHARE = 0.1  # of the memory that the process may use on a GPU
_IDLE_SHARE_OF_FREE = 0.25
_LONGEST_WAIT = 2**16  # in attempts that are turned down
_MOST_FAILURES = 1024

# Reentrant, as a garbage collection may clear a shelf at any moment.
_lock = threading.RLock()
_shelves: "weakref.WeakSet[Shelf]" = weakref.WeakSet()
_clock = itertools.count()


class Entry(Protocol):
    """Graphs with their static tensors."""

    def __len__(self) -> int:
        """An entry without graphs is not kept."""

    @property
    def nbytes(self) -> int: ...


@dataclass(eq=False)
class Lease:
    """One caller's hold on an entry. `entry` is None until the caller builds one."""

    key: Hashable
    device: torch.device
    epoch: int
    entry: Any = None
    released_at: int = 0
    has_met_side_stream: bool = False
    nbytes: int = 0


@dataclass
class _Failure:
    reason: str
    wait: float  # attempts until the next try; infinite if lasting
    left: float = field(init=False)

    def __post_init__(self) -> None:
        self.left = self.wait


class Failures:
    """What could not be recorded, by key."""

    def __init__(self) -> None:
        self._failures: OrderedDict[Hashable, _Failure] = OrderedDict()

    def note_failure(self, key: Hashable, error: NotReplayable) -> None:
        """A passing failure is tried again, each time after four times the wait."""
        with _lock:
            last = self._failures.pop(key, None)
            wait = min(4 * last.wait, _LONGEST_WAIT) if last else 0
            wait = max(wait, error.first_wait) if isinstance(error, NotNow) else math.inf
            self._failures[key] = _Failure(str(error), wait)
            if len(self._failures) > _MOST_FAILURES:
                self._failures.popitem(last=False)

    def require_no_failure(self, key: Hashable) -> None:
        """Counts as an attempt. Raises the key's last failure again, unless it is time to try."""
        if (failure := self._failures.get(key)) and failure.left > 0:
            failure.left -= 1
            raise (NotReplayable if failure.left == math.inf else NotNow)(failure.reason)

    def forgive(self, key: Hashable) -> None:
        """After a success, so that a later failure starts from the shortest wait."""
        with _lock:
            self._failures.pop(key, None)


class Allowance:
    """Stops a client from recording graphs that do not pay off, as when no two calls are alike. In eager runs."""

    _COST, _SLACK = 40, 0.02  # of a recording; the share of eager time that may be risked

    def __init__(self, recordings: float = 64) -> None:
        """So many `recordings` may be made on credit."""
        self._left = self._most = recordings * self._COST

    def spend(self) -> None:
        """Before a recording."""
        with _lock:
            if self._left < self._COST:
                raise NotNow("its graphs have cost more time than they saved")
            self._left -= self._COST

    def earn(self, *, replayed: int, eager: int) -> None:
        with _lock:
            self._left = min(self._left + replayed + self._SLACK * eager, self._most)


class Shelf(Failures):
    """One client's idle entries and failures, by key. The pool holds it weakly, so it goes with its model."""

    def __init__(self) -> None:
        super().__init__()
        self._idle: list[Lease] = []  # the least recently used first
        # A caller may end as garbage in a cycle. Were its graphs garbage too, they would come back already finalised.
        self._leased: set[Lease] = set()
        self._epoch = 0
        with _lock:
            _shelves.add(self)

    def __len__(self) -> int:
        return len(self._idle)

    def lease(self, key: Hashable, device: torch.device) -> Lease:
        """Takes an idle entry, if there is one with this key. `release` must follow."""
        with _lock:
            found = next((x for x in self._idle[::-1] if (x.key, x.device) == (key, device)), None)
            self._forget(found)
            self._leased.add(lease := found or Lease(key, device, self._epoch))
        if device.type == "cuda":
            stream, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
            if stream != default:
                lease.has_met_side_stream = True
                stream.wait_stream(default)
        return lease

    def release(self, lease: Lease) -> None:
        """Makes the entry idle, unless the shelf was cleared meanwhile."""
        self._leased.discard(lease)
        if not lease.entry:
            return
        if lease.has_met_side_stream:  # neither the next caller nor torch's allocator knows to wait for this one
            torch.cuda.current_stream(lease.device).synchronize()
        with _lock:
            if lease.epoch == self._epoch:
                lease.released_at, lease.nbytes = now(), lease.entry.nbytes
                self._idle = [*self._idle, lease][-MOST_IDLE:]
        trim(lease.device)

    def _forget(self, lease: Lease | None) -> None:
        self._idle = [other for other in self._idle if other is not lease]

    def clear(self) -> None:
        """Drops all entries, the leased ones as they come back, and all failures."""
        with _lock:
            self._idle, self._failures, self._epoch = [], OrderedDict(), self._epoch + 1


def _idle_on(device: torch.device) -> list[tuple[Shelf, Lease]]:
    found = [(shelf, lease) for shelf in list(_shelves) for lease in shelf._idle if lease.device == device]
    return sorted(found, key=lambda pair: pair[1].released_at)


def evict(device: torch.device, kept_bytes: float = 0) -> bool:
    """Drops idle entries, the oldest first, down to `kept_bytes`. Returns whether any was dropped."""
    with _lock:
        idle = _idle_on(device)
        total, count = sum(lease.nbytes for _, lease in idle), len(idle)
        while idle and (total > kept_bytes or not kept_bytes):
            shelf, lease = idle.pop(0)
            shelf._forget(lease)
            total -= lease.nbytes
    return len(idle) < count


def _memory(device: torch.device, wanted: float) -> tuple[float, float]:
    """The bytes that the process may still allocate, or at least `wanted`, and its limit."""
    if device.type != "cuda":
        return math.inf, math.inf
    free, total = torch.cuda.mem_get_info(device)
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    if limit == total and free >= wanted:  # torch's statistics take long to gather
        return free, limit
    reserved, allocated = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    return min(free + reserved, limit) - allocated, limit


def budget(device: torch.device, wanted: float) -> float:
    """The bytes that idle entries may hold, or at least `wanted`."""
    free, limit = _memory(device, wanted / _IDLE_SHARE_OF_FREE)
    return max(min(IDLE_SHARE * limit, _IDLE_SHARE_OF_FREE * free), 0)


def now() -> int:
    """On the clock by which entries are the oldest."""
    return next(_clock)


def bytes_used_since(device: torch.device, moment: int) -> int:
    """Of the idle entries."""
    with _lock:
        return sum(lease.nbytes for _, lease in _idle_on(device) if lease.released_at > moment)


def trim(device: torch.device) -> bool:
    """Keeps idle entries within the budget, which shrinks as the GPU fills. Returns whether there were any."""
    with _lock:
        idle = sum(lease.nbytes for _, lease in _idle_on(device))
    if idle:
        evict(device, budget(device, idle))
    return idle > 0


def require_room(device: torch.device, nbytes: float) -> None:
    """Raises NotNow unless so much is free, if need be after idle entries have made way."""
    if _memory(device, nbytes)[0] < nbytes and not (evict(device) and _memory(device, nbytes)[0] >= nbytes):
        raise NotNow("there was no memory for a graph")

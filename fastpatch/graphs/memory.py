"""One memory budget on each device for the graphs of all models, whether they are idle or leased.

A graph is on probation until a job has come back to it from another one. Those on probation make way for a new one if
they hold more than a little memory, so a job whose shapes never recur keeps next to nothing. The others stay until the
budget itself is full.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from fastpatch.graphs.failures import NotNow

SHARE_OF_DEVICE = 0.1  # of the memory that the process may use on a GPU
_SHARE_OF_FREE = 0.25
_PROBATION_BYTES, _PROBATION_SHARE = 2**29, 0.15  # the latter of what the job itself holds, if that is more

lock = threading.RLock()  # It is reentrant, as a garbage collection may drop graphs at any moment.
_all_slots: "weakref.WeakSet[Slot]" = weakref.WeakSet()
_clock = itertools.count()


@dataclass(eq=False)
class Slot:
    """The place of an entry: some graphs with their static tensors. An entry has a length, and a size in `nbytes`."""

    key: Hashable
    device: torch.device
    has_recurred: bool = False
    entry: Any = None  # None until a caller builds one, and again once it has been dropped
    is_leased: bool = True
    last_used: int = 0  # on the clock of `now`
    nbytes: int = 0  # of the entry when it was last released
    has_met_side_stream: bool = False

    def __post_init__(self) -> None:
        with lock:
            _all_slots.add(self)


def now() -> int:
    """A count that only grows, by which slots are the oldest."""
    return next(_clock)


def _slots_on(device: torch.device) -> list[Slot]:
    """Those with an entry, the least recently used first."""
    with lock:
        found = [slot for slot in list(_all_slots) if slot.device == device and slot.entry is not None]
    return sorted(found, key=lambda slot: slot.last_used)


def _drop_oldest(slots: list[Slot], kept_bytes: float) -> bool:
    """Drops idle ones until those that are left hold at most `kept_bytes`. Returns whether any was dropped."""
    total, has_dropped = sum(slot.nbytes for slot in slots), False
    with lock:
        for slot in slots:
            if not slot.is_leased and (total > kept_bytes or not kept_bytes):
                slot.entry, has_dropped = None, True
                total -= slot.nbytes
    return has_dropped


def evict(device: torch.device) -> bool:
    """Drops all idle entries. Returns whether there were any."""
    return _drop_oldest(_slots_on(device), 0)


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
    """The bytes that all entries may hold, or at least `wanted`."""
    free, limit = _memory(device, wanted / _SHARE_OF_FREE)
    return max(min(SHARE_OF_DEVICE * limit, _SHARE_OF_FREE * free), 0)


def room(device: torch.device, wanted: float, share_kept_free: float) -> float:
    """The bytes that may be allocated with that share of the limit left over. Idle entries make way for `wanted`."""
    free, limit = _memory(device, math.inf)
    spare = free - share_kept_free * limit if limit < math.inf else free
    return room(device, wanted, share_kept_free) if spare < wanted and evict(device) else spare


def trim(device: torch.device) -> bool:
    """Keeps the entries within the budget, which shrinks as the GPU fills. Returns whether any was idle."""
    slots = _slots_on(device)
    has_idle = not all(slot.is_leased for slot in slots)
    if has_idle:
        _drop_oldest(slots, budget(device, sum(slot.nbytes for slot in slots)))
    return has_idle


def require_within_budget(device: torch.device, nbytes: int, since: int) -> None:
    """Raises unless so much fits beside the entries that are leased, or have been used since that moment.

    To push those out would have them push this one out in turn.
    """
    nbytes += sum(slot.nbytes for slot in _slots_on(device) if slot.is_leased or slot.last_used > since)
    if nbytes > budget(device, nbytes):
        raise NotNow("its graph would not fit in the memory that graphs may keep")


def make_room(device: torch.device, nbytes: float) -> None:
    """Before a recording that needs so much, with its checks. Raises if that is not free once idle entries are gone."""
    slots = _slots_on(device)
    allowance = max(_PROBATION_BYTES, _PROBATION_SHARE * (in_use(device) - sum(slot.nbytes for slot in slots)))
    _drop_oldest([slot for slot in slots if not (slot.has_recurred or slot.is_leased)], allowance)
    if _memory(device, nbytes)[0] < nbytes and not (evict(device) and _memory(device, nbytes)[0] >= nbytes):
        raise NotNow("there was no memory for a graph")


def in_use(device: torch.device) -> int:
    """The bytes of all live tensors."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

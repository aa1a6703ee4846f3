"""What a model keeps between passes: the calls that it has seen, its graphs, and the guards that say if they hold."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage, nn

from fastpatch.graphs import pool
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.guards import Guards
from fastpatch.graphs.pool import Allowance, Failures, Lease, Shelf
from fastpatch.graphs.recording import SharedMemory
from fastpatch.passes import eligibility
from fastpatch.passes.call import Call
from fastpatch.passes.leaves import Weights
from fastpatch.passes.padding import Bucket

_MOST_SEEN, _MOST_SHARING = 4096, 32
_ON_CREDIT = 8  # recordings: unlike a decode step, a pass may never come again
_CALLS_TO_FORGIVE = 64
_CHANGED = "the model has changed"


@dataclass(eq=False)
class Sighting:
    """Of one shape of call, or of one bucket. It then stands for their long key, which is slow to hash and compare."""

    count: int = 0  # of a shape's calls, or of a bucket's lengths
    bucket: Bucket | None = None
    in_bucket: "Sighting | None" = None
    latest: int = -1  # on the pool's clock
    previous: int = -1
    nbytes: int = 0  # that its graph took when it was last recorded


class Workspace:
    """What a call leases: passes that share their scratch memory, and so run one at a time."""

    def __init__(self) -> None:
        self.memory = SharedMemory()
        self.passes: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.passes)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes + sum(step.nbytes for step in self.passes.values())


class PassGraphs:
    """For one mode of the model, so that going from training to evaluation and back drops nothing."""

    def __init__(self) -> None:
        self.shelf, self.allowance = Shelf(), Allowance(_ON_CREDIT)
        self.roots: dict[Hashable, tuple[int, ...]] = {}  # where backward passes have started, by kind of call
        self.has_refused = False  # if so, the models inside get their turn
        self._watched: tuple[Guards, Weights] | None = None
        self._changes = Failures()  # of the model as a whole; it outlasts the shelf's
        self._calm_calls = 0
        self._seen: OrderedDict[Hashable, Sighting] = OrderedDict()
        self._lock = threading.RLock()

    def clear(self) -> None:
        self._watched = None
        self.shelf.clear()

    def sighting(self, key: Hashable) -> Sighting:
        """What is known of the calls with this key. The longest unseen are forgotten."""
        with self._lock:
            if (found := self._seen.get(key)) is None:
                found = self._seen[key] = Sighting()
                if len(self._seen) > _MOST_SEEN:
                    self._seen.popitem(last=False)
            else:
                self._seen.move_to_end(key)
            found.previous, found.latest = found.latest, pool.now()
            return found

    def note_change(self, failure: NotReplayable) -> None:
        """New guards take milliseconds, so a model that keeps changing is looked at less and less often."""
        self.clear()
        self._calm_calls = 0
        self._changes.note_failure(None, NotNow(str(failure)))

    def hold(self, model: nn.Module, device: torch.device) -> "Hold":
        """Drops the graphs if the model has changed."""
        with self._lock:
            self._changes.require_no_failure(None)
            try:
                guards, weights = self._watched or self._watch(model, device)
                if (storages := guards.pin()) is None or not guards.hold():
                    raise NotNow(_CHANGED)
            except NotReplayable as failure:
                self.note_change(failure)
                raise
            self._calm_calls += 1
            if self._calm_calls == _CALLS_TO_FORGIVE:
                self._changes.forgive(None)
            return Hold(self, guards, weights, storages)

    def _watch(self, model: nn.Module, device: torch.device) -> tuple[Guards, Weights]:
        self.shelf.clear()
        try:
            eligibility.check_model(model, device)
        except NotReplayable:
            self.has_refused = True
            raise
        note_loss = weakref.WeakMethod(self._note_loss)
        self._watched = watched = Guards(model, device, on_freed=lambda: (note_loss() or bool)()), Weights(model)
        return watched

    def _note_loss(self) -> None:
        if self._watched:  # once for all the weights that go
            self.note_change(NotNow(_CHANGED))


class Hold:
    """One call's lease on a graph, with the weights that it reads. If nobody releases it, its end does."""

    def __init__(self, graphs: PassGraphs, guards: Guards, weights: Weights, storages: list[UntypedStorage]) -> None:
        self.graphs, self.guards, self.weights, self._storages = graphs, guards, weights, storages
        self._lease: Lease | None = None
        self._key: Hashable = None

    def lease(self, key: Hashable, device: torch.device, *, shares_memory: bool) -> None:
        self.graphs.shelf.require_no_failure(key)
        self._key, self._lease = key, self.graphs.shelf.lease(None if shares_memory else key, device)
        if self._lease.entry is None:
            self._lease.entry = Workspace()

    @property
    def workspace(self) -> Workspace:
        assert self._lease
        return self._lease.entry

    @property
    def entry(self) -> Any:
        return self._lease and self.workspace.passes.get(self._key)

    @entry.setter
    def entry(self, entry: Any) -> None:
        passes = self.workspace.passes if self._lease else {}
        passes.pop(self._key, None)
        if entry is not None:
            passes[self._key] = entry
        if len(passes) > _MOST_SHARING:
            del passes[next(iter(passes))]

    def is_model_unchanged(self) -> bool:
        with self.graphs._lock:
            return self.guards.hold()

    def fail(self, failure: NotReplayable) -> None:
        self.entry = None
        self.graphs.shelf.note_failure(self._key, failure)
        self.graphs.has_refused |= not isinstance(failure, NotNow)

    def count_replay(self) -> None:
        self.entry.replays += 1
        if self.entry.replays == _CALLS_TO_FORGIVE:
            self.graphs.shelf.forgive(self._key)

    def start_from(self, roots: tuple[int, ...], call: Call) -> None:
        """Has later graphs record the backward pass from these outputs."""
        self.entry, self.graphs.roots[call.structure] = None, roots

    def release(self) -> None:
        lease, self._lease, self._storages = self._lease, None, []
        if lease:
            self.graphs.shelf.release(lease)

    __del__ = release

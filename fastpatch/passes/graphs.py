"""What a module keeps between passes: its graphs, and what each shape of call has cost so far."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from fastpatch.graphs import memory, payoff
from fastpatch.graphs.cache import GraphCache
from fastpatch.graphs.payoff import CaptureBudget, Timing
from fastpatch.graphs.recording import SharedMemory
from fastpatch.passes import eligibility

# The eager calls of a shape that earn it a recording. That takes longer than they did, and until replays have won the
# time back, other shapes must earn the rest of it too. So a job is never behind by much more than one recording.
CALLS_TO_RECORD = 20
_CALLS_TO_RECORD_A_PROMPT, _ROUNDS_BETWEEN_WAITS = 3, 10
_MOST_SHAPES, _MOST_SHARING = 4096, 256


@dataclass(eq=False)
class ShapeStats:
    """Of one shape of call. It then stands for that shape's long key, which is slow to hash and compare."""

    eager_calls: int = 0  # since a recording was last tried
    fastest: float = math.inf  # the host's seconds for an eager call; first calls take longer, as they load kernels
    has_graph: bool = False  # in some state of the model, unless it has been dropped since
    failure: str = ""  # why its last recording gave no graph
    latest: int = -1  # on the clock of the memory budget
    previous: int = -1
    nbytes: int = 0  # that its graph took when it was last recorded

    # Of the key without any values on the host: those of its first call, and the places where another call's differed.
    first_values: dict[int, Hashable] | None = None
    host_inputs: tuple[int, ...] = ()
    needs_values: bool = False  # whether its graphs cannot take those as inputs

    def note_values(self, values: dict[int, Hashable]) -> None:
        first = self.first_values = self.first_values or values
        self.host_inputs = tuple(at for at in sorted(values) if at in self.host_inputs or values[at] != first[at])

    def note_call(self) -> None:
        self.previous, self.latest = self.latest, memory.now()

    def note_eager_call(self, seconds: float) -> None:
        self.eager_calls, self.fastest = self.eager_calls + 1, min(self.fastest, seconds)

    def note_backlog(self, timing: Timing) -> None:
        """Calls that leave the GPU busy have lost no time."""
        if not payoff.is_host_bound(timing):
            self.eager_calls, self.failure = -_ROUNDS_BETWEEN_WAITS * CALLS_TO_RECORD, payoff.NO_GAIN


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

    def keep(self, key: Hashable, step: Any) -> None:
        self.passes[key] = step
        if len(self.passes) > _MOST_SHARING:
            del self.passes[next(iter(self.passes))]


class PassGraphs(GraphCache):
    """A pass may never come again, so none is recorded until its eager calls have lost some time."""

    def __init__(self, *, is_training: bool) -> None:
        super().__init__(eligibility.check_model, skips_backward=is_training)
        self.has_refused = False  # if so, the parts inside get their turn
        self._shapes: OrderedDict[Hashable, ShapeStats] = OrderedDict()
        self._shapes_lock = threading.Lock()

    def stats(self, key: Hashable) -> ShapeStats:
        """What is known of the calls with this key. The longest unseen are forgotten."""
        with self._shapes_lock:
            if (found := self._shapes.get(key)) is None:
                found = self._shapes[key] = ShapeStats()
                if len(self._shapes) > _MOST_SHAPES:
                    self._shapes.popitem(last=False)
            else:
                self._shapes.move_to_end(key)
            return found

    def is_paid_for(self, stats: ShapeStats, decoding: CaptureBudget | None) -> bool:
        """Whether the time lost to eager calls covers a recording, and what earlier ones have yet to win back.

        A prompt may also be paid for with what the decode steps of its `generate` have saved, one prompt at a time.
        """
        if stats.eager_calls < _CALLS_TO_RECORD_A_PROMPT - 1:
            return False
        price = CALLS_TO_RECORD * stats.fastest
        if decoding and not self.budget.debt and decoding.saved - decoding.spent >= price:
            return True
        return stats.eager_calls * stats.fastest >= price + self.budget.debt

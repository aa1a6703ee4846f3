"""What the report says of the calls of a model."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

NOT_CALLED = "generate has not been called"
_MOST_REASONS = 64


@dataclass
class Outcome:
    """Of one call."""

    steps: int = 0  # that were replayed
    reason: str = ""  # why some were not

    def __str__(self) -> str:
        if not self.steps:
            return self.reason or "the call ended before a graph was verified"
        return f"{self.steps} steps were replayed" + (f", and not others, as {self.reason}" if self.reason else "")


class History:
    """Of all calls of one model, from any thread."""

    observer: ClassVar[Callable[["History"], None] | None] = None  # is told of each call, under `fastpatch run`

    def __init__(self) -> None:
        self.last = Outcome(reason=NOT_CALLED)
        self.replayed_calls = 0
        self._reasons: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, outcome: Outcome) -> None:
        with self._lock:
            self.last = outcome
            if outcome.steps:
                self.replayed_calls += 1
            else:
                is_listed = str(outcome) in self._reasons or len(self._reasons) < _MOST_REASONS
                self._reasons[str(outcome) if is_listed else "other reasons"] += 1
        if History.observer:
            History.observer(self)

    def unreplayed_calls(self) -> Counter[str]:
        """The counts by reason. It is a copy, as other threads may be adding to them."""
        with self._lock:
            return self._reasons.copy()

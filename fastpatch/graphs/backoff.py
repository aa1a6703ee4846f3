"""Remembers what could not be recorded, so that it is tried again less and less often, or never."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from fastpatch.graphs.failures import NotNow, NotReplayable

_FIRST_WAIT, _LONGEST_WAIT = 4, 2**16  # in attempts that are turned down
_MOST_FAILURES = 1024


@dataclass
class _Failure:
    kind: type[NotReplayable]
    reason: str
    wait: float  # attempts until the next try; infinite if the failure is lasting
    left: float


class Backoff:
    """Failures by key. It keeps no exception, whose frames would keep the memory of the failed recording."""

    def __init__(self) -> None:
        self._failures: OrderedDict[Hashable, _Failure] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, key: Hashable, error: NotReplayable) -> None:
        """A passing failure is tried again, each time after four times the wait."""
        with self._lock:
            last = self._failures.pop(key, None)
            wait = min(4 * last.wait, _LONGEST_WAIT) if last else _FIRST_WAIT
            wait = wait if isinstance(error, NotNow) else math.inf
            self._failures[key] = _Failure(type(error), str(error), wait, wait)
            if len(self._failures) > _MOST_FAILURES:
                self._failures.popitem(last=False)

    def require_none(self, key: Hashable) -> None:
        """Counts as an attempt. Raises the key's last failure again, unless it is time to try."""
        if (failure := self._failures.get(key)) and failure.left > 0:
            failure.left -= 1
            raise failure.kind(failure.reason)

    def reset(self, key: Hashable) -> None:
        """After a success, so that a later failure starts from the shortest wait."""
        with self._lock:
            self._failures.pop(key, None)

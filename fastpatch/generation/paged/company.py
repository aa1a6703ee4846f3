"""The calls that are decoding on one model at the same time, and how they wait for each other's memory."""

import contextlib
import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fastpatch.graphs import memory

Result = TypeVar("Result")
_SHARE_KEPT_FREE = 0.04  # of a GPU's memory, for all else that the threads do while pages fill it
_LONGEST_WAIT = 1.0  # seconds, as memory may also come free with no call ending


class Company:
    """A call is a member from before its prompt until it returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: Counter[int] = Counter()  # by thread, as a callback may call generate itself
        self._waiting = 0
        self._departure = threading.Condition()
        self._room = 0.0  # the bytes that were free when last measured, less those taken since

    def __len__(self) -> int:
        """The threads that have a call."""
        return len(self._calls)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        own = Counter([threading.get_ident()])
        with self._departure:
            self._calls += own
        try:
            yield
        finally:
            with self._departure:
                self._calls -= own
                self._departure.notify_all()

    def take_room(self, nbytes: int) -> None:
        """Before pages are allocated. In company it raises OutOfMemoryError while a little memory is still free."""
        if len(self) > 1 and nbytes > self._room:
            self._room = memory.room(self._device, nbytes, _SHARE_KEPT_FREE)
            if nbytes > self._room:
                raise torch.OutOfMemoryError(f"fastpatch: no memory is free for {nbytes} more bytes of keys and values")
        self._room -= nbytes

    def once_there_is_memory(self, attempt: Callable[[], Result]) -> Result:
        """Repeats an attempt that runs out of memory, for as long as another call may yet free some.

        The caller must hold next to no memory between the attempts.
        """
        was_alone = len(self) == 1
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if was_alone and self._is_alone():
                    raise
            gc.collect()  # The failure's frames may hold memory in a cycle.
            with self._departure:
                if not self._is_alone():
                    self._waiting += 1
                    try:
                        self._departure.wait(_LONGEST_WAIT)
                    finally:
                        self._waiting -= 1
                was_alone = self._is_alone()

    def _is_alone(self) -> bool:
        """Whether every other call is waiting for memory."""
        return len(self) - self._waiting <= 1

"""Has the threads that use one GPU take turns at work that is bound by Python."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_turns: "dict[torch.device, threading.RLock]" = {}


@contextlib.contextmanager
def host_turn(device: torch.device) -> Iterator[None]:
    """Threads that run a model's Python at once hand the GIL on at each operator, and all run much slower."""
    turn = _turns.setdefault(device, threading.RLock())  # another GPU's work need not wait for this one's
    has_turn = turn.acquire(timeout=1)  # a hook may be waiting for another thread
    try:
        yield
    finally:
        if has_turn:
            turn.release()

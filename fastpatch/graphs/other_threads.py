"""Has other threads wait out a capture, where they would otherwise fail in it.

While any stream captures, CUDA refuses to synchronise the whole device, and torch to free its cached memory. While a
capture draws random numbers, torch before 2.12 refuses other draws on that GPU. So a thread that enters one of torch's
functions for those is stopped at its first instruction until the capture has ended. Python's monitoring does that from
3.12 on, and no function is replaced. What torch writes in C, such as `torch.rand`, cannot be stopped in this way.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F

DEVICE_CALLS = (
    torch.cuda.synchronize,
    torch.cuda.empty_cache,
    torch.accelerator.synchronize,
    torch.accelerator.empty_cache,
)
DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout

_UNRESERVED_TOOLS = (4, 3)  # The other ids of Python's monitoring are meant for debuggers and profilers.
_LONGEST_WAIT, _POLL = 10.0, 1e-4  # seconds; the first ends a deadlock over some lock of the user's


def _threads_in(codes: Collection[CodeType]) -> set[int]:
    return {
        thread
        for thread, top in sys._current_frames().items()
        if any(frame.f_code in codes for frame, _ in traceback.walk_stack(top))
    }


@contextlib.contextmanager
def holding_back(functions: Collection[Callable[..., Any]]) -> Iterator[None]:
    """Inside, no other thread runs these functions. Entering waits for any that is in one. Uses must not overlap."""
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = monitoring and next((x for x in _UNRESERVED_TOOLS if monitoring.get_tool(x) is None), None)
    if not tool:
        yield
        return
    codes = {function.__code__ for function in functions if hasattr(function, "__code__")}
    owner, stopped, has_ended = threading.get_ident(), set[int](), threading.Event()

    def on_start(*_: object) -> None:
        if (thread := threading.get_ident()) != owner:
            stopped.add(thread)
            has_ended.wait(_LONGEST_WAIT)

    monitoring.use_tool_id(tool, "fastpatch")
    try:
        monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
        for code in codes:
            monitoring.set_local_events(tool, code, monitoring.events.PY_START)
        deadline = time.monotonic() + _LONGEST_WAIT
        while _threads_in(codes) - stopped - {owner} and time.monotonic() < deadline:
            time.sleep(_POLL)
        yield
    finally:
        has_ended.set()
        for code in codes:
            monitoring.set_local_events(tool, code, 0)
        monitoring.register_callback(tool, monitoring.events.PY_START, None)
        monitoring.free_tool_id(tool)

"""Another thread's calls wait until a capture has ended, and then run as they would have."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.nn.functional as F

from fastpatch.graphs.capture import Graph
from fastpatch.graphs.other_threads import holding_back

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


def test_a_call_waits_in_another_thread_but_not_in_this_one():
    def note(events, event):
        events.append(event)

    events = []
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), holding_back([note]):
            assert wait([pool.submit(note, events, "other")], timeout=0.05).not_done
            note(events, "own")
            raise KeyError
        pool.submit(note, events, "later")
    assert events == ["own", "other", "later"] and "fastpatch" not in map(sys.monitoring.get_tool, range(6))


def test_a_call_that_has_begun_ends_first():
    has_begun, may_end, events = threading.Event(), threading.Event(), []

    def slow():
        has_begun.set()
        may_end.wait()
        events.append("ended")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow)
        has_begun.wait()
        threading.Timer(0.05, may_end.set).start()
        with holding_back([slow]):
            events.append("held")
    assert events == ["ended", "held"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        lambda _: torch.cuda.synchronize(),
        lambda _: torch.accelerator.synchronize(),
        lambda _: torch.cuda.empty_cache(),
        lambda x: F.dropout(x, 0.5),
    ],
)
def test_a_thread_that_never_rests_notices_no_capture(call):
    x, is_done = torch.ones(4096, device="cuda"), threading.Event()

    def other_thread():
        while not is_done.is_set():
            call(x)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(other_thread)
        try:
            graphs = [Graph(lambda: F.dropout(x + 1, 0.5), x.device, draws=True) for _ in range(5)]
        finally:
            is_done.set()
    other.result()
    assert all(set(graph.replay().tolist()) == {0, 4} for graph in graphs)

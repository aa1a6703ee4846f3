"""Leases, the memory budget and back-off."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest
import torch

from fastpatch.graphs import pool
from fastpatch.graphs.failures import NotNow, NotReplayable

CPU = torch.device("cpu")


@contextlib.contextmanager
def leased(shelf, key):
    lease = shelf.lease(key, CPU)
    yield lease
    shelf.release(lease)


def stock(shelf, key, nbytes=10):
    with leased(shelf, key) as lease:
        lease.entry = SimpleNamespace(nbytes=nbytes)
    return lease.entry


def test_an_entry_serves_one_caller_at_a_time():
    entry = stock(shelf := pool.Shelf(), "a")
    with leased(shelf, "a") as first, leased(shelf, "a") as second:
        assert first.entry is entry and second.entry is None
    assert shelf.lease("b", CPU).entry is None and shelf.lease("a", CPU).entry is entry


def test_an_entry_that_was_out_when_its_shelf_was_cleared_does_not_come_back():
    stock(shelf := pool.Shelf(), "a")
    with leased(shelf, "a"):
        shelf.clear()
    assert len(shelf) == 0


def test_all_shelves_share_one_budget_and_the_oldest_entry_makes_way(monkeypatch):
    pool.evict(CPU)
    shelves, memory = [pool.Shelf(), pool.Shelf()], [1000]
    monkeypatch.setattr(pool, "_memory", lambda *_: (memory[0], 1000))
    for index in range(3):
        stock(shelves[index % 2], index, nbytes=40)
    assert [len(shelf) for shelf in shelves] == [1, 1] and shelves[0].lease(0, CPU).entry is None
    memory[0] = 200
    pool.trim(CPU)
    assert [len(shelf) for shelf in shelves] == [1, 0]
    with pytest.raises(NotNow, match="no memory"):
        pool.require_room(CPU, 300)
    assert len(shelves[0]) == 0


def test_a_passing_failure_is_tried_ever_more_rarely_and_a_lasting_one_never():
    shelf, tries = pool.Shelf(), []
    for attempt in range(100):
        with contextlib.suppress(NotNow):
            shelf.require_no_failure("passing")
            tries.append(attempt)
            shelf.note_failure("passing", NotNow("busy"))
    assert tries == [0, 5, 22, 87]
    shelf.note_failure("lasting", NotReplayable("never"))
    for _ in range(100):
        with pytest.raises(NotReplayable, match="never"):
            shelf.require_no_failure("lasting")


def test_an_entry_without_graphs_is_freed_on_release():
    with leased(shelf := pool.Shelf(), "a") as lease:
        lease.entry = set()
    entry = weakref.ref(lease.entry)
    del lease
    assert len(shelf) == 0 and entry() is None

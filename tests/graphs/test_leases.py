"""Leases, the memory budget and back-off."""

import contextlib
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from calls import idle_entries
from fastpatch.graphs import memory
from fastpatch.graphs.backoff import Backoff
from fastpatch.graphs.cache import GraphCache
from fastpatch.graphs.failures import NotNow, NotReplayable

CPU = torch.device("cpu")


@dataclass
class Entry:
    nbytes: int


class Client:
    def __init__(self):
        self.model, self.graphs = nn.Linear(2, 2), GraphCache(lambda *_: None)
        self.state = self.graphs.new_state(self.model, CPU)

    def __len__(self):
        return len(idle_entries(self.graphs))

    def lease(self, key):
        return self.graphs.lease(self.state, key, CPU)

    def stock(self, key, nbytes=10):
        lease = self.lease(key)
        lease.entry = entry = Entry(nbytes)
        lease.release()
        return entry


@pytest.fixture
def free(monkeypatch):
    """The bytes that are free, of a thousand."""
    memory.evict(CPU)
    left = [1000]
    monkeypatch.setattr(memory, "_memory", lambda *_: (left[0], 1000))
    return left


def test_an_entry_serves_one_caller_at_a_time():
    entry = (client := Client()).stock("a")
    first, second = client.lease("a"), client.lease("a")
    assert first.entry is entry and second.entry is None
    del first, second
    assert client.lease("b").entry is None and client.lease("a").entry is entry


def test_an_entry_that_was_out_when_the_graphs_were_cleared_does_not_come_back():
    (client := Client()).stock("a")
    entry = weakref.ref((kept := client.lease("a")).entry)
    client.graphs.clear()
    assert entry() is not None
    kept.release()
    assert len(client) == 0 and entry() is None


def test_all_models_share_one_budget_and_the_oldest_entry_makes_way(free):
    clients = [Client(), Client()]
    for index in range(3):
        clients[index % 2].stock(index, nbytes=40)
    assert list(map(len, clients)) == [1, 1] and clients[0].lease(0).entry is None
    free[0] = 200
    memory.trim(CPU)
    assert list(map(len, clients)) == [1, 0]
    with pytest.raises(NotNow, match="no memory"):
        memory.make_room(CPU, 300)
    assert len(clients[0]) == 0


def test_the_budget_counts_leased_entries(free):
    (client := Client()).stock("a", nbytes=70)
    lease = client.lease("a")
    with pytest.raises(NotNow, match="would not fit"):
        memory.require_within_budget(CPU, 40, memory.now())
    client.stock("b", nbytes=40)
    assert len(client) == 0 and lease.entry.nbytes == 70


def test_entries_that_were_never_used_again_make_way_for_a_new_one():
    client = Client()
    for key in "abc":
        client.stock(key, nbytes=2**29)
    client.lease("a").release()
    memory.make_room(CPU, 0)
    assert [client.lease(key).entry is not None for key in "abc"] == [True, False, True]


def test_calls_in_a_row_do_not_end_an_entrys_probation_but_a_second_recording_does():
    client = Client()
    for is_kept in False, True:
        client.stock("a", nbytes=2**30)
        client.lease("a").release()
        memory.make_room(CPU, 0)
        assert len(client) == is_kept


def test_a_passing_failure_is_tried_ever_more_rarely_and_a_lasting_one_never():
    backoff, tries = Backoff(), []
    for attempt in range(100):
        with contextlib.suppress(NotNow):
            backoff.require_none("passing")
            tries.append(attempt)
            backoff.note("passing", NotNow("busy"))
    assert tries == [0, 5, 22, 87]
    backoff.note("lasting", NotReplayable("never"))
    for _ in range(100):
        with pytest.raises(NotReplayable, match="never"):
            backoff.require_none("lasting")


def test_an_entry_without_graphs_is_freed_on_release():
    lease = (client := Client()).lease("a")
    lease.entry = set()
    entry = weakref.ref(lease.entry)
    lease.release()
    assert len(client) == 0 and entry() is None

"""The life of every graph: decode steps, forwards and training steps alike.

A graph is right only for the state of the model in which it was recorded. So a GraphCache keeps a few ModelStates,
each with its guards and its own graphs, and a setting that returns to an earlier value finds its earlier graphs.

    find_state, or new_state   checks the guards
    lease                      takes an idle entry for one caller, and keeps the weights alive while it may replay
    watch                      runs a real eager call, and shows that its Python may be skipped from then on
    (the caller records a graph into the lease, and checks it)
    GraphLease.release         makes the entry idle, within the memory budget
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

from fastpatch.graphs import memory
from fastpatch.graphs.backoff import Backoff
from fastpatch.graphs.failures import BEING_CHECKED, NotNow, NotReplayable, OwnCode, explained
from fastpatch.graphs.memory import Slot
from fastpatch.graphs.payoff import CaptureBudget
from fastpatch.graphs.recording import side_stream
from fastpatch.guards import vouch
from fastpatch.guards.model import ModelGuards
from fastpatch.guards.origins import Origin
from fastpatch.guards.trace import Function, Trace
from fastpatch.guards.walk import Walk
from fastpatch.ops.core.garbage import without_garbage_collection

Result = TypeVar("Result")
MOST_STATES, MOST_IDLE = 8, 32  # of a cache, and entries of a state
CHANGED = "the model has changed"
_MOST_KEYS = 1024


class OwnCodeForNow(NotNow, OwnCode):
    """Some of the user's code had to run in this call, but may not in a later one."""


class KeepsState(OwnCodeForNow):
    """A call has changed the model, or something that its code reads."""


class ModelState:
    """One setting of a model, with the graphs that were recorded in it."""

    def __init__(self, guards: ModelGuards) -> None:
        self.guards, self.backoff = guards, Backoff()
        self.runs_user_code = False  # as far as the watched calls show
        self.is_dropped = False
        # Leased ones too. A caller may end as garbage in a cycle, and its graphs must not be finalised with it.
        self.slots: list[Slot] = []
        self.keys: set[Hashable] = set()  # that have had an entry, even one that is gone
        self._read: set[int] = set()

    def depend_on(self, storages: Collection[int]) -> None:
        """Takes the memory that a new graph reads."""
        self._read.update(storages)
        self.guards.depend_on(storages)

    def weight_versions(self) -> int:
        """Grows with each change of a weight in place."""
        return sum(x._version for x in self.guards.tensors() if not x.is_inference())

    def widen(self, guards: ModelGuards) -> None:
        """Takes guards of the same state that cover more code."""
        guards.depend_on(self._read)
        self.guards = guards


class GraphLease:
    """One caller's use of an entry. `entry` is None until the caller builds one.

    It is released by `__del__` if nobody does so, as when a training step's backward pass never runs.
    """

    def __init__(self, state: ModelState, slot: Slot, weights: list[torch.UntypedStorage]) -> None:
        self.state, self.key, self._weights = state, slot.key, weights
        self.counted_bytes = slot.nbytes  # of the entry, in the memory budget
        self._slot: Slot | None = slot

    @property
    def entry(self) -> Any:
        return self._slot and self._slot.entry

    @entry.setter
    def entry(self, entry: Any) -> None:
        assert self._slot
        self._slot.entry = entry

    def release(self) -> None:
        slot, self._slot, state = self._slot, None, self.state
        if slot is None:
            return
        if slot.has_met_side_stream:  # neither the next caller nor torch's allocator knows to wait for this one
            torch.cuda.current_stream(slot.device).synchronize()
        with memory.lock:
            slot.entry = None if state.is_dropped else slot.entry or None
            slot.nbytes = slot.entry.nbytes if slot.entry else 0
            slot.is_leased, slot.last_used = False, memory.now()
            idle = sorted((x for x in state.slots if x.entry and not x.is_leased), key=lambda x: x.last_used)
            state.slots = [x for x in state.slots if x.is_leased] + idle[-MOST_IDLE:]
        self._weights = []
        if slot.nbytes:
            memory.trim(slot.device)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """The default outlives the module's globals at exit."""
        if not is_exiting():
            self.release()


class GraphCache:
    """All that one use of one model keeps between calls. It does not keep the model alive.

    `check_model` raises NotReplayable for a model that can have no graph at all.
    """

    def __init__(self, check_model: Callable[[nn.Module, torch.device], None], *, skips_backward: bool = False) -> None:
        self.budget = CaptureBudget()
        self.states: list[ModelState] = []  # the most recently used first
        self._check_model, self._skips_backward = check_model, skips_backward
        self._functions: dict[CodeType, Function] = {}  # that any watched call has run
        self._lock = threading.RLock()

    def clear(self) -> None:
        """Drops all graphs, the leased ones as they come back."""
        self._drop(self.states)

    def _drop(self, states: list[ModelState]) -> None:
        with memory.lock:
            self.states = [state for state in self.states if state not in states]
            for state in states:
                state.is_dropped, state.slots = True, [slot for slot in state.slots if slot.is_leased]

    def _drop_lost_states(self) -> None:
        if lost := [state for state in self.states if state.guards.has_lost_a_part]:
            self._drop(lost)

    def holds(self, state: ModelState) -> bool:
        """Whether the model is in this state."""
        with self._lock:
            return not state.is_dropped and state.guards.hold()

    def find_state(self) -> ModelState | None:
        """The state that the model is in, if it has been in it before."""
        for state in self.states:
            if self.holds(state):
                if self.states[:1] != [state]:
                    with memory.lock:
                        self.states = sorted(self.states, key=lambda other: other is not state)
                return state
        return None

    def new_state(self, model: nn.Module, device: torch.device) -> ModelState:
        """Takes the model as it is now, which takes milliseconds."""
        with self._lock, without_garbage_collection():
            if state := self.find_state():  # another thread's
                return state
            self._check_model(model, device)
            state = ModelState(self._guards(self._walk(model), device))
            with memory.lock:
                self._drop(sorted(self.states, key=lambda old: not old.slots)[MOST_STATES - 1 :])
                self.states = [state, *self.states]
            return state

    def _walk(self, model: nn.Module) -> Walk:
        # The user's own functions are followed before they have run, so that their first run shows what it changes.
        return Walk([model], list(self._functions.values()), descends=True, also_follows=vouch.is_users_own)

    def _guards(self, walk: Walk, device: torch.device) -> ModelGuards:
        drop = weakref.WeakMethod(self._drop_lost_states)
        return ModelGuards(walk, device, on_freed=lambda: (drop() or bool)())

    def lease(self, state: ModelState, key: Hashable, device: torch.device, has_recurred: bool = False) -> GraphLease:
        """Takes an idle entry, if there is one with this key. A new one is on probation, unless it `has_recurred`."""
        if (weights := state.guards.pin()) is None:
            raise NotNow(CHANGED)
        with memory.lock:
            idle = (x for x in state.slots[::-1] if x.entry and not x.is_leased and (x.key, x.device) == (key, device))
            if slot := next(idle, None):
                slot.is_leased = True
                slot.has_recurred = slot.has_recurred or any(x.last_used > slot.last_used for x in state.slots)
            else:
                state.slots.append(slot := Slot(key, device, has_recurred or key in state.keys))
                state.keys = state.keys | {key} if len(state.keys) < _MOST_KEYS else {key}
        if stream := side_stream(device):
            slot.has_met_side_stream = True
            stream.wait_stream(torch.cuda.default_stream(device))
        return GraphLease(state, slot, weights)

    def watch(
        self, state: ModelState, model: nn.Module, device: torch.device, call: Callable[[], Result], *, traces: bool
    ) -> tuple[Result, NotReplayable | None]:
        """Makes a real call, exactly once. Gives its result, and why its Python may not be skipped, or else None.

        Without `traces`, which slows the call, it is taken to run the same code as an earlier one that was watched.
        """
        guards, held = state.guards, self.holds(state)
        loose = guards.loose_tensors()
        trace = Trace()
        with trace if traces else contextlib.nullcontext():
            result = call()
        with self.budget.spending():
            try:
                with explained(), self._lock:
                    is_unchanged = held and guards.hold() and guards.has_loose_tensors(loose)
                    self._vouch_for(trace, state, model, device, is_unchanged)
            except NotReplayable as failure:
                return result, failure.with_traceback(None)
        return result, None

    def _vouch_for(
        self, trace: Trace, state: ModelState, model: nn.Module, device: torch.device, is_unchanged: bool
    ) -> None:
        ran, followed = list(trace.functions.values()), state.guards.followed
        self._functions.update({function.code: Function(function.code, function.scope) for function in ran})
        unguarded = [function for function in ran if function.code not in followed]
        has_user_code = any(function.origin is Origin.USER for function in ran)
        state.runs_user_code |= has_user_code
        if unguarded or has_user_code:
            walk = self._walk(model)
            if unguarded and is_unchanged:
                state.widen(self._guards(walk, device))
            if reason := vouch.obstacle(walk, ran, device, skips_backward=self._skips_backward):
                raise (OwnCodeForNow if reason.endswith(vouch.UNREACHED) else OwnCode)(reason)
        if not is_unchanged:
            raise KeepsState("it keeps state on the model, or in an object that its code reads")
        if any(function.origin is Origin.USER for function in unguarded):  # the next call will show what those change
            raise NotNow(BEING_CHECKED)

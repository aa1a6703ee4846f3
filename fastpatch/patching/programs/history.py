"""What is kept for one layer between its calls: the states that it has been in, and what became of those calls."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.patching.programs.call import LayerCall
from fastpatch.patching.programs.state import LayerState
from fastpatch.programs.symbolic.tracer import Untraceable

_STATES_KEPT = 4  # so that a setting which returns to an earlier value finds its programs
_MOST_CHANGES, _CALLS_TO_REST = 8, 256  # A layer that is new before so many calls in a row is left alone for a while.
_MOST_NOTES = 1024


def _place_of(x: Tensor) -> tuple[torch.UntypedStorage, int, torch.Size] | None:
    with torch._C.DisableTorchFunction():
        is_plain = x.layout is torch.strided and not x.is_nested
        return (x.untyped_storage(), int(x.storage_offset()), x.shape) if is_plain else None


def _with_notes(notes: dict[Hashable, Any], key: Hashable, value: Any) -> dict[Hashable, Any]:
    """It keeps at least the latest _MOST_NOTES."""
    notes.pop(key, None)
    notes[key] = value
    return notes if len(notes) < 2 * _MOST_NOTES else dict(list(notes.items())[-_MOST_NOTES:])


class LayerHistory:
    def __init__(self) -> None:
        self.states: list[LayerState] = []  # the latest first
        self.calls = 0
        self.served = 0  # the calls that a program has run
        self.packed = 0  # those of them that ran on real tokens alone
        self.why_padded: str | None = None  # why the last one that could have skipped its padding did not
        self.reason: str | None = None  # why the last one that could have had a program had none
        self.packed_in_checkpoints: dict[Hashable, None] = {}  # the sizes of the latest such calls
        self._changes = 0
        self._served_shapes: dict[Hashable, bool] = {}
        # By the input's storage and not its address, which another tensor may get once it has been freed.
        self._served_inputs = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, bool]]()

    def describe(
        self, layer: nn.Module, args: Any, kwargs: Any, device: torch.device, *, is_repeat: bool
    ) -> tuple[LayerState, LayerCall, list[Any]] | None:
        """The layer's state, the call, and what the layer holds and then the call's numbers. None at an obstacle."""
        self.calls += not is_repeat
        try:
            state, held = self._state_now(layer, device, may_rest=not is_repeat)
            if state.obstacle or (not is_repeat and state.is_watched()):
                raise Untraceable(state.obstacle or "has a hook inside")
            call = LayerCall(
                args, kwargs, state.cache_index, held, is_repeat=is_repeat, takes_numbers=state.takes_numbers
            )
        except Untraceable as obstacle:
            self.reason = str(obstacle)
            return None
        if not is_repeat:  # which must do what its first run did
            state.kind.drop_outdated_programs()
        return state, call, [*held, *call.numbers.values()] if call.numbers else held

    def _state_now(self, layer: nn.Module, device: torch.device, *, may_rest: bool) -> tuple[LayerState, Any]:
        for state in (states := self.states):
            if (held := state.held(layer)) is not None:
                if state is not states[0]:
                    self.states = sorted(states, key=lambda other: other is not state)
                self._changes = 0
                return state, held
        if may_rest and self._changes >= _MOST_CHANGES:
            self._changes = (self._changes + 1) % (_MOST_CHANGES + _CALLS_TO_REST)
            raise Untraceable("changes between its calls")
        self._changes += 1
        state = LayerState(layer, device)
        self.states = [state, *states][:_STATES_KEPT]
        if (held := state.held(layer)) is None:  # as a NaN never equals its copy
            raise Untraceable("changes between its calls")
        return state, held

    def note_served(self, x: Tensor, is_served: bool) -> None:
        """Takes whether a program has run a call on this input, which a checkpoint may repeat."""
        if place := _place_of(x):
            storage, offset, shape = place
            self._served_inputs[storage] = _with_notes(self._served_inputs.get(storage, {}), (offset, shape), is_served)
            self._served_shapes = _with_notes(self._served_shapes, shape, is_served)

    def note_padding_needed(self, reason: str) -> None:
        """A prompt has had to run again for this layer, and so would all others while the layer stays as it is."""
        self.why_padded = reason
        for state in self.states[:1]:
            state.kind.restarts_prompts = True

    def restarts_prompts(self, layer: nn.Module) -> bool:
        for state in self.states:
            if state.kind.restarts_prompts and state.held(layer) is not None:
                state.kind.drop_outdated_programs()
                return state.kind.restarts_prompts
        return False

    def note_packed(self, sizes: Hashable) -> None:
        """Takes the sizes of a call that has run on its real tokens, and that a checkpoint may repeat."""
        self.packed_in_checkpoints = _with_notes(self.packed_in_checkpoints, sizes, None)

    def was_served(self, x: Tensor) -> bool | None:
        """For the call on this very input, or else for the latest one of its shape."""
        if not (place := _place_of(x)):
            return None
        storage, offset, shape = place
        return self._served_inputs.get(storage, {}).get((offset, shape), self._served_shapes.get(shape))

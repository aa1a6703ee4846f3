"""The forward of a patched layer: a program where one serves the call, and otherwise the patch as written."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling

from fastpatch.graphs import recording
from fastpatch.guards.switches import has_global_hooks
from fastpatch.guards.trace import active_trace
from fastpatch.ops.core.dispatch import is_transformed
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.patching.programs.call import LayerCall
from fastpatch.patching.programs.kind import NO_RESULT, Subject
from fastpatch.patching.programs.state import LayerState
from fastpatch.patching.programs.watchers import Programs, setting, without_modes
from fastpatch.patching.small_calls import fusing_small_calls
from fastpatch.programs.symbolic.tracer import Untraceable

_MOST_CHANGES, _CALLS_TO_REST = 8, 256  # A layer that changes before so many calls in a row is left alone for a while.
_AS_IT_IS = contextlib.nullcontext()


class LayerHistory:
    def __init__(self) -> None:
        self.state: LayerState | None = None
        self.calls = self.changes = 0
        self.served = 0  # the calls that a program has run
        self.reason: str | None = None  # why the last one that could have had a program had none

    def describe(self, layer: nn.Module, args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
        """The call and the layer's weights, or two Nones if something rules out any program."""
        self.calls += 1
        try:
            state, weights = self._state_now(layer, device)
            if state.obstacle or state.is_watched():
                raise Untraceable(state.obstacle or "has a hook inside")
            call = LayerCall(args, kwargs, state.cache_index)
        except Untraceable as obstacle:
            self.reason = str(obstacle)
            return None, None
        state.kind.drop_outdated_programs()
        return call, weights

    def _state_now(self, layer: nn.Module, device: torch.device) -> tuple[LayerState, Any]:
        if self.state and (weights := self.state.weights(layer)) is not None:
            self.changes = 0
            return self.state, weights
        if self.changes >= _MOST_CHANGES:
            self.changes = (self.changes + 1) % (_MOST_CHANGES + _CALLS_TO_REST)
            raise Untraceable("changes between its calls")
        self.changes += 1
        state = self.state = LayerState(layer, device, self.state)
        return state, state.weights(layer)


histories: "weakref.WeakKeyDictionary[nn.Module, LayerHistory]" = weakref.WeakKeyDictionary()


def _is_eligible(layer: nn.Module, x: Any, wanted: Programs) -> bool:
    """Whether this is a call for inference. `x` is its first argument."""
    return (
        type(x) is Tensor
        and wanted is not Programs.OFF
        and (x.is_cuda or x.device.type in recording.DEVICE_TYPES or wanted is Programs.ANYWHERE)
        and not (layer.training or x.is_nested or is_transformed() or has_global_hooks())
        and x.numel() > 0
    )


def _call_layer(
    forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any, device: torch.device, is_watched: bool
) -> Any:
    history = histories.get(layer) or histories.setdefault(layer, LayerHistory())
    trace = active_trace() if is_watched else None
    with trace.paused() if trace else _AS_IT_IS:
        with without_modes() if is_watched else _AS_IT_IS:
            call, weights = history.describe(layer, args, kwargs, device)
        state: Any = history.state
        result = state.kind.run(call, weights, state.cache_index) if call else NO_RESULT
    if result is not NO_RESULT:
        history.served += 1
        if trace:
            trace.add(state.kind.functions)
        return result
    if call is None or trace or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return forward(layer, *args, **kwargs)
    if not state.kind.can_trace(call):
        history.reason = state.kind.refusal or "needs a new trace for too many of its sizes"
        return forward(layer, *args, **kwargs)
    subject = Subject(layer, forward, state.module_ids, state.cache_index, weights)
    with fusing_small_calls(), without_garbage_collection():
        result, is_served = state.kind.run_and_trace(subject, call, lambda: state.weights(layer) is not None)
    history.served += is_served
    history.reason = None if is_served else state.kind.refusal
    return result


def with_programs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the forward of a layer's patch."""

    def forward_or_program(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() or is_compiling()):
            x: Any = args[0] if args else next(iter(kwargs.values()), None)
            wanted = setting.get()
            is_watched = bool(_len_torch_dispatch_stack() or _len_torch_function_stack() or active_trace())
            if (wanted is Programs.WATCHED or not is_watched) and _is_eligible(self, x, wanted):
                return _call_layer(forward, self, args, kwargs, x.device, is_watched)
        return forward(self, *args, **kwargs)

    return forward_or_program

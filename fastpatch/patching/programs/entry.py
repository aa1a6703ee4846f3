"""The forward of a patched layer: a program where one serves the call, and otherwise the patch as written."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling

from fastpatch.graphs import recording
from fastpatch.guards.switches import has_global_hooks
from fastpatch.guards.trace import is_tracing_lines
from fastpatch.ops.core.dispatch import is_transformed
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.patching import small_calls
from fastpatch.patching.programs.call import LayerCall
from fastpatch.patching.programs.kind import NO_RESULT, Subject
from fastpatch.patching.programs.state import LayerState
from fastpatch.patching.small_calls import fusing_small_calls
from fastpatch.programs.symbolic.tracer import Untraceable

CALLS_TO_TRACE = 3  # A job of one or two calls would not win the time of a trace back.
_MOST_CHANGES, _CALLS_TO_REST = 8, 256  # A layer that changes before so many calls in a row is left alone for a while.


class LayerHistory:
    def __init__(self) -> None:
        self.state: LayerState | None = None
        self.calls = self.changes = 0
        self.served = 0  # the calls that a program has run
        self.reason: str | None = None  # why the last one that could have had a program had none


histories: "weakref.WeakKeyDictionary[nn.Module, LayerHistory]" = weakref.WeakKeyDictionary()
_traces_at_once = ContextVar("fastpatch_traces_at_once", default=False)


@contextlib.contextmanager
def tracing_at_once() -> Iterator[None]:
    """For a call that is made only to get its programs: it is traced even if it is the first, and on any device."""
    token = _traces_at_once.set(True)
    try:
        yield
    finally:
        _traces_at_once.reset(token)


def _is_eligible(layer: nn.Module, x: Any) -> bool:
    """Whether this is a small call for inference, which nothing is watching. `x` is its first argument."""
    return (
        type(x) is Tensor
        and not (layer.training or _len_torch_dispatch_stack() or _len_torch_function_stack() or is_transformed())
        and (x.is_cuda or x.device.type in recording.DEVICE_TYPES or _traces_at_once.get())
        and not x.is_nested
        and 0 < x.numel() * x.shape[-1:].numel() < small_calls.LEAST_WORK
        and not (is_tracing_lines() or has_global_hooks() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))
    )


def _described(history: LayerHistory, layer: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Any:
    """The call, the layer's state and its weights. Raises Untraceable for what rules out any program."""
    state = history.state
    if state and (weights := state.weights(layer)) is not None:
        history.changes = 0
    elif history.changes >= _MOST_CHANGES:
        history.changes = (history.changes + 1) % (_MOST_CHANGES + _CALLS_TO_REST)
        raise Untraceable("changes between its calls")
    else:
        history.changes += 1
        state = history.state = LayerState(layer, device, state)
        weights = state.weights(layer)
    if state.obstacle or state.is_watched():
        raise Untraceable(state.obstacle or "has a hook inside")
    return LayerCall(args, kwargs, state.cache_index), state, weights


def _call_layer(forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Any:
    history = histories.get(layer) or histories.setdefault(layer, LayerHistory())
    history.calls += 1
    try:
        call, state, weights = _described(history, layer, args, kwargs, device)
    except Untraceable as obstacle:
        history.reason, call = str(obstacle), None
    if call is None:
        return forward(layer, *args, **kwargs)
    if (result := state.kind.run(call, weights, state.cache_index)) is not NO_RESULT:
        history.served += 1
        return result
    if not state.kind.can_trace(call):
        history.reason = state.kind.refusal or "needs a new trace for too many of its sizes"
        return forward(layer, *args, **kwargs)
    with fusing_small_calls():  # as its program will, so that the bits do not change
        if history.calls < CALLS_TO_TRACE and not _traces_at_once.get():
            return forward(layer, *args, **kwargs)
        subject = Subject(layer, forward, state.module_ids, state.cache_index, weights)
        with without_garbage_collection():
            return state.kind.run_and_trace(subject, call, lambda: state.weights(layer) is not None)


def with_programs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the forward of a layer's patch."""

    def forward_or_program(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() or is_compiling()):
            x = args[0] if args else next(iter(kwargs.values()), None)
            if _is_eligible(self, x):
                return _call_layer(forward, self, args, kwargs, x.device)  # type: ignore[union-attr]
        return forward(self, *args, **kwargs)

    return forward_or_program

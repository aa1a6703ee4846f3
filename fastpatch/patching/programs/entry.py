"""The forward of a patched layer: a program where one serves the call, and otherwise the patch as written.

A layer's attention and MLP have this forward too. A program of the whole layer covers them, so they get programs of
their own only if the layer has none.
"""

import contextlib
import functools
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
from fastpatch.patching.programs.attempts import saving_hooks
from fastpatch.patching.programs.history import LayerHistory
from fastpatch.patching.programs.kind import NO_RESULT
from fastpatch.patching.programs.missing import ProgramMissing
from fastpatch.patching.programs.skipping import SkippingCall
from fastpatch.patching.programs.tracing import Subject
from fastpatch.patching.programs.watchers import ProgramUse, is_under_a_mode, programs, setting, without_modes

Forward = Callable[..., Any]
_AS_IT_IS = contextlib.nullcontext()

histories: "weakref.WeakKeyDictionary[nn.Module, LayerHistory]" = weakref.WeakKeyDictionary()


def _history_of(layer: nn.Module) -> LayerHistory:
    return histories.get(layer) or histories.setdefault(layer, LayerHistory())


def _is_watched() -> bool:
    return bool(_len_torch_dispatch_stack() or _len_torch_function_stack() or active_trace())


def _is_eligible(layer: nn.Module, x: Tensor, wanted: ProgramUse) -> bool:
    """`x` is the call's first argument. DataParallel's replicas last for one call, and so would their programs."""
    return (
        wanted is not ProgramUse.OFF
        and (wanted is ProgramUse.WATCHED or not (_is_watched() and (is_under_a_mode() or active_trace())))
        and not (x.is_nested or is_transformed() or has_global_hooks() or "_is_replica" in vars(layer))
        and x.numel() > 0
    )


def _call_layer(
    forward: Forward, layer: nn.Module, args: Any, kwargs: Any, x: Tensor, *, is_repeat: bool = False
) -> tuple[Any, bool]:
    """Gives the result, and whether that is a program's. With `is_repeat`, it must be one again."""
    history = _history_of(layer)
    skipping = SkippingCall.of(layer, history, x, is_repeat=is_repeat)
    outcome = _run_layer(forward, layer, history, args, kwargs, x.device, skipping, is_repeat)
    if skipping:
        skipping.finish()
    return outcome


def _run_layer(
    forward: Forward,
    layer: nn.Module,
    history: LayerHistory,
    args: Any,
    kwargs: Any,
    device: torch.device,
    skipping: SkippingCall | None,
    is_repeat: bool,
) -> tuple[Any, bool]:
    is_watched = _is_watched()
    trace = active_trace() if is_watched else None
    with trace.paused() if trace else _AS_IT_IS:
        with without_modes() if is_watched else _AS_IT_IS:
            described = history.describe(layer, args, kwargs, device, is_repeat=is_repeat)
        if described:
            state, call, held = described
            runner = skipping.on(state.kind) if skipping else state.kind
            result = runner.run(call, held, state.cache_index)
    if not described:
        return forward(layer, *args, **kwargs), False
    if result is not NO_RESULT:
        history.served += not is_repeat
        if trace:
            trace.add(state.kind.functions)
        return result, True
    refusal = state.kind.refusal_of(call)
    is_capturing = device.type in recording.DEVICE_TYPES and torch.cuda.is_current_stream_capturing()
    if is_capturing and not refusal and setting.get() is ProgramUse.WATCHED:
        raise ProgramMissing(functools.partial(with_programs(forward), layer), call)
    if refusal or trace or is_capturing:
        history.reason = refusal.reason if refusal else history.reason
        with _AS_IT_IS if refusal and refusal.lets_parts_run else programs(ProgramUse.OFF):
            return forward(layer, *args, **kwargs), False
    subject = Subject(layer, forward, state.module_ids, state.cache_index, held)
    with without_garbage_collection():
        result, history.reason = runner.run_and_trace(
            subject, call, lambda: call.is_unchanged and state.held(layer) is not None
        )
    history.served += history.reason is None and not is_repeat
    return result, history.reason is None


def _call_checkpointed(
    forward: Forward, layer: nn.Module, args: Any, kwargs: Any, x: Tensor, wanted: ProgramUse
) -> Any:
    """A checkpoint runs the layer again in the backward pass. Both runs must save the same tensors, so both or neither
    are a program's, whatever has begun or ceased to watch the layer in between.
    """
    history, is_in_backward = _history_of(layer), torch._C._current_graph_task_id() != -1
    was_served = history.was_served(x) if is_in_backward and wanted is not ProgramUse.OFF else None
    if was_served or (was_served is None and _is_eligible(layer, x, wanted)):
        result, is_served = _call_layer(forward, layer, args, kwargs, x, is_repeat=bool(was_served))
    else:
        result, is_served = forward(layer, *args, **kwargs), False
    if not is_in_backward:
        history.note_served(x, is_served)
    return result


def with_programs(forward: Forward) -> Forward:
    """Wraps the forward of a patch."""

    def forward_or_program(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is Tensor and not is_compiling():
            wanted = setting.get()
            if x.is_cuda or x.device.type in recording.DEVICE_TYPES or wanted is ProgramUse.ANYWHERE:
                if saving_hooks() and not is_transformed():
                    return _call_checkpointed(forward, self, args, kwargs, x, wanted)
                if _is_eligible(self, x, wanted):
                    return _call_layer(forward, self, args, kwargs, x)[0]
        return forward(self, *args, **kwargs)

    return forward_or_program

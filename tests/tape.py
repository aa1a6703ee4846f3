"""The CPU's stand-in for a CUDA graph: a tape of operators."""

import contextlib
import threading
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastpatch.graphs import payoff, recording
from fastpatch.ops.core.operands import ALLOCATIONS, storage_of, tensors_in, written_by

aten = torch.ops.aten
_local = threading.local()
_is_gpu_capturing = torch.cuda.is_current_stream_capturing


def as_torchs(function):
    """For a function that stands in for a library's, or spies on one. As the user's code, it would not be skipped."""
    scope = function.__globals__ | {"__name__": "torch.stand_in"}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__, copy.__qualname__ = function.__module__, function.__qualname__
    return copy


def waits_for_the_gpu(func, args, kwargs):
    if func.overloadpacket is aten.index:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    is_sized = kwargs.get("output_size") is not None
    return torch.Tag.data_dependent_output in func.tags or (
        torch.Tag.dynamic_output_shape in func.tags and not is_sized
    )


class Tape(TorchDispatchMode):
    """Like a graph, it freezes Python state, refuses host reads, reads older tensors in place and reuses its own."""

    def __init__(self):
        super().__init__()
        self.calls, self.originals, self._own = [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        if waits_for_the_gpu(func, args, kwargs):
            raise AssertionError(f"{func} reached a capture")
        if func.overloadpacket is aten.set_:  # like a view, it launches nothing
            return func(*args, **kwargs)
        if func.overloadpacket in ALLOCATIONS:  # nor does this, and a graph would not keep its result alive
            self._own.add(storage_of(out := func(*args, **kwargs)))
            return out
        self.originals += [(x, x.clone()) for x in written_by(func, args, kwargs) if storage_of(x) not in self._own]
        out = func(*args, **kwargs)
        given = set(map(storage_of, tensors_in([*args, *kwargs.values()])))
        made = [None if storage_of(x) in given else x for x in tensors_in([out])]
        self._own.update(storage_of(x) for x in made if x is not None)
        if func._schema.is_mutable or any(x is not None for x in made):
            self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, made))))
        return out

    def replay(self):
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            for func, args, kwargs, made in self.calls:
                for old, new in zip(made, tensors_in([func(*args, **kwargs)]), strict=True):
                    if old is not None:
                        old.copy_(new)


def record(function):
    _local.is_capturing = True
    try:
        with Tape() as tape:
            function()
    finally:
        _local.is_capturing = False
        while tape.originals:  # a capture runs nothing
            x, original = tape.originals.pop()
            x.data.copy_(original)  # unseen by autograd, which may have saved it
    return tape


def _is_capturing():
    return getattr(_local, "is_capturing", False) or (torch.cuda.is_initialized() and _is_gpu_capturing())


def _clock():
    """Each reading is a millisecond after the thread's last."""
    _local.time = getattr(_local, "time", 0) + 2**-10
    return _local.time


@contextlib.contextmanager
def installed():
    """Has models on the CPU replay too, and gives any device the timing of a GPU that waits for its host.

    All thresholds stay those that users have. Only the clock is simulated, so that a busy machine decides no test.
    """
    on_gpu = recording.record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            recording,
            "record",
            lambda f, device, *rest: on_gpu(f, device, *rest) if device.type == "cuda" else record(f),
        )
        patch.setattr(recording, "DEVICE_TYPES", ("cuda", "cpu"))
        patch.setattr(torch.cuda, "is_current_stream_capturing", as_torchs(_is_capturing))
        patch.setattr(payoff, "clock", as_torchs(_clock))
        patch.setattr(payoff, "timed", as_torchs(lambda function, _: (function(), payoff.Timing(2**-10, 0))))
        patch.setattr(payoff, "replay_seconds", lambda replay, _: (replay(), 2**-13))
        yield

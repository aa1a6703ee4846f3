"""The CPU's stand-in for a CUDA graph: a tape of operators."""

import contextlib
import math
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastpatch.graphs import recording
from fastpatch.graphs.operands import storage_of, tensors_in, written_by
from fastpatch.passes import payoff

aten = torch.ops.aten
_local = threading.local()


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
        self.calls, self.originals = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        if waits_for_the_gpu(func, args, kwargs):
            raise AssertionError(f"{func} reached a capture")
        if func.overloadpacket is aten.set_:  # like a view, it launches nothing
            return func(*args, **kwargs)
        self.originals += [(x, x.clone()) for x in written_by(func, args, kwargs)]
        out = func(*args, **kwargs)
        given = set(map(storage_of, tensors_in([*args, *kwargs.values()])))
        made = [None if storage_of(x) in given else x for x in tensors_in([out])]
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


@contextlib.contextmanager
def installed():
    """Has models on the CPU replay too, and every pass count as worth a graph, so that no clock decides a test."""
    on_gpu, is_capturing = recording.record, torch.cuda.is_current_stream_capturing
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            recording,
            "record",
            lambda f, device, *rest: on_gpu(f, device, *rest) if device.type == "cuda" else record(f),
        )
        patch.setattr(payoff, "LEAST_HOST_SHARE", 0)
        patch.setattr(payoff, "MOST_REPLAY_SHARE", math.inf)
        patch.setattr(recording, "DEVICE_TYPES", ("cuda", "cpu"))
        patch.setattr(
            torch.cuda,
            "is_current_stream_capturing",
            lambda: getattr(_local, "is_capturing", False) or (torch.cuda.is_initialized() and is_capturing()),
        )
        yield

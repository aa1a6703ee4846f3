from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastpatch.generation import eligibility, recording


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it freezes Python state, refuses host reads, and reads older tensors in place."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.literals = set()  # tensors made from Python numbers, which a GPU run would keep on the host

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_literal := func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.lift_fresh_copy.default
        given = set(map(id, leaves([args, *kwargs.values()])))
        is_literal = is_literal or (given and given <= self.literals)
        if torch.Tag.data_dependent_output in func.tags and not is_literal:
            raise RuntimeError(f"{func} reads a tensor on the host")
        made = leaves(out := func(*args, **kwargs))
        (self.literals.update if is_literal else self.literals.difference_update)(map(id, made))
        self.calls.append((func, args, kwargs, made))
        return out

    def replay(self, result):
        fresh = {}

        def current(value):
            return list(map(current, value)) if isinstance(value, list | tuple) else fresh.get(id(value), value)

        for func, args, kwargs, made in self.calls:
            out = func(*current(args), **{name: current(value) for name, value in kwargs.items()})
            fresh.update(zip(map(id, made), leaves(out), strict=True))
        return current(result)


@pytest.fixture(autouse=True)
def replay_on_cpu(monkeypatch):
    on_gpu = recording.record

    def record(function, device, beside, warm_up):
        if device.type == "cuda":
            return on_gpu(function, device, beside, warm_up)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            result = warm_up().clone()  # a graph reuses its output too
            with Tape() as tape:
                out = function()
        return recording.Replay(SimpleNamespace(replay=lambda: result.copy_(tape.replay(out))), result)

    monkeypatch.setattr(recording, "record", record)
    monkeypatch.setattr(eligibility, "DEVICE_TYPES", ("cuda", "cpu"))

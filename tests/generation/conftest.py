from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fastpatch.generation import eligibility, recording


@pytest.fixture(autouse=True)
def replay_on_cpu(monkeypatch):
    """A trace freezes Python state and refuses host reads as a CUDA graph does, and here reuses its output too."""
    on_gpu = recording.record

    def record(function, device, beside, warm_up):
        if device.type == "cuda":
            return on_gpu(function, device, beside, warm_up)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            result = warm_up().clone()
            traced = make_fx(lambda: function())()
        return recording.Replay(SimpleNamespace(replay=lambda: result.copy_(traced())), result)

    monkeypatch.setattr(recording, "record", record)
    monkeypatch.setattr(eligibility, "DEVICE_TYPES", ("cuda", "cpu"))

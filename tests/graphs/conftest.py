import pytest
import torch


@pytest.fixture(autouse=True)
def everything_replays(replay_on_cpu):
    """The tests here run on the CPU too."""


@pytest.fixture
def place(device):
    """The device, as tensors name it."""
    return torch.empty(0, device=device).device

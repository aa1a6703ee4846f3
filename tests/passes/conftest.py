import math

import pytest

from fastpatch.passes import payoff


@pytest.fixture(autouse=True)
def everything_replays(replay_on_cpu, monkeypatch):
    """The tests here run on the CPU too, and no clock decides them."""
    monkeypatch.setattr(payoff, "LEAST_HOST_SHARE", 0)
    monkeypatch.setattr(payoff, "MOST_REPLAY_SHARE", math.inf)

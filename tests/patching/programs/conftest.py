import pytest


@pytest.fixture(autouse=True)
def everything_replays(replay_on_cpu):
    """The tests here run on the CPU too."""

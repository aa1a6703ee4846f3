import pytest
from paging import steps  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def everything_replays(replay_on_cpu):
    """The tests here run on the CPU too."""

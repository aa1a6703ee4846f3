import pytest


@pytest.fixture(autouse=True)
def fusions_run(replay_on_cpu):
    """The tests here are of what large and recorded calls compute."""

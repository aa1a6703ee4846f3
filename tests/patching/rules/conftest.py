import pytest


@pytest.fixture(autouse=True)
def fusions_run(large_calls):
    """The tests here are of what large and recorded calls compute."""

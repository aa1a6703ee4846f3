import pytest

from fastpatch.patching.padding import context


@pytest.fixture(autouse=True)
def tiny_calls_are_large(replay_on_cpu, monkeypatch):
    """The tests here run on the CPU too, and on calls that would not be worth packing."""
    monkeypatch.setattr(context, "LEAST_WORK", 1)

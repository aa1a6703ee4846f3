"""What a running generate call tells the forwards that it makes."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from fastpatch.graphs.payoff import CaptureBudget


class Generating(NamedTuple):
    budget: CaptureBudget  # of its decode steps
    backbone: nn.Module | None = None  # whose steps replay, while the model around it runs as written
    step: Callable[[dict[str, Any]], Any] | None = None  # takes the place of that module's forward


current: ContextVar[Generating | None] = ContextVar("fastpatch_generating", default=None)


@contextlib.contextmanager
def generating(call: Generating) -> Iterator[None]:
    token = current.set(call)
    try:
        yield
    finally:
        current.reset(token)

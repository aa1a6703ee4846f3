"""The one module through which pickles find our private classes and functions, wherever those are defined.

Each is listed here under a name that never changes, and so it may move or be renamed. It must keep taking the
arguments and the state that earlier releases have stored.
"""

from collections.abc import Callable
from typing import TypeVar

Definition = TypeVar("Definition", bound=Callable[..., object])


def pickled_as(name: str) -> Callable[[Definition], Definition]:
    """Has pickles refer to a class or a function as `fastpatch.pickles.NAME`."""

    def register(definition: Definition) -> Definition:
        definition.__module__, definition.__qualname__ = __name__, name
        globals()[name] = definition
        return definition

    return register

"""Gives the random operators of one thread a generator of their own, so that no global stream is touched."""

import functools
from typing import Any

import torch

from fastpatch.ops.core.dispatch import EagerDispatchMode


@functools.cache
def _with_a_generator(func: Any) -> Any:
    """The overload of a random operator that has the same arguments and also takes a generator, or None."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return None
    wanted = {"generator", *(x.name for x in func._schema.arguments)}
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((x for x in (func, *overloads) if {y.name for y in x._schema.arguments} == wanted), None)


class PrivateDraws(EagerDispatchMode):
    """For code that runs on the CPU. Saving and restoring the global state would repeat another thread's numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:  # it takes no generator
            x, rate = args[:2]
            kept = torch.empty_like(x).bernoulli_(1 - rate, generator=self.generator)
            return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept.bool()
        if (overload := _with_a_generator(func)) and (kwargs or {}).get("generator") is None:
            return overload(*args, **(kwargs or {}) | {"generator": self.generator})
        return func(*args, **(kwargs or {}))

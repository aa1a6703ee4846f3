"""Triton kernels and C++ extensions use tensors with no operator to show it, so nothing may be put off past them.

A capture finds them, as its graph grows between two operators. In later runs, all is written after the first of those.
"""

from collections.abc import Hashable
from typing import Any

import torch

from fastpatch.graphs.fusion.launches import Launches
from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.ops.core.library import device_problem, kernels
from fastpatch.ops.core.operands import tensors_in


def captured_nodes(device: torch.device | None) -> int:
    """The size of the graph that the current stream is capturing, if any."""
    if device is None or device.type != "cuda" or device_problem(device.index):
        return 0
    return kernels.captured_nodes(torch._C._cuda_getCurrentRawStream(device.index))


class Barriers(Interceptor):
    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches, self._known, self._device = launches, launches.plan.barriers, launches.plan.device
        self._last: Hashable = None  # the last operator, if it left anything unwritten
        self._nodes = captured_nodes(self._device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._look_back()
        result, launches = func(*args, **(kwargs or {})), self._launches
        operator = func, *(x.shape for x in tensors_in(args))
        if operator in self._known:
            launches.write_all()
        self._last = operator if launches.open or launches.pending.steps else None
        self._nodes = captured_nodes(self._device)
        return result

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if failure[0] is None:
            self._look_back()

    def _look_back(self) -> None:
        if self._nodes != captured_nodes(self._device):
            self._launches.plan.has_unseen_kernels = True
            self._known.update([self._last] if self._last else [])

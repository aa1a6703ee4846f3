"""Triton kernels and C++ extensions use tensors with no operator to show it, so nothing may stay unwritten past them.

A capture finds them, as its graph grows between two operators. In later runs, all is written after the first of those.
"""

from collections.abc import Hashable
from typing import Any

import torch

from fastpatch.ops.core.library import device_problem, kernels
from fastpatch.ops.core.operands import tensors_in
from fastpatch.programs.decode.backlog import Backlog
from fastpatch.programs.decode.plan import Plan


def _captured_nodes(device: torch.device) -> int:
    """The size of the graph that the current stream is capturing, if any."""
    if device.type != "cuda" or device_problem(device.index):
        return 0
    return kernels.captured_nodes(torch._C._cuda_getCurrentRawStream(device.index))


class Barriers:
    def __init__(self, plan: Plan, backlog: Backlog) -> None:
        self._plan, self._backlog = plan, backlog
        self._last: Hashable = None  # the last operator, if it left anything unwritten
        self._graph_size = _captured_nodes(plan.device)

    def before_operator(self) -> None:
        if self._graph_size != _captured_nodes(self._plan.device):
            self._plan.has_unseen_kernels = True
            self._plan.barriers.update([self._last] if self._last else [])

    def after_operator(self, func: Any, args: Any) -> None:
        self._last = (func, *(x.shape for x in tensors_in(args))) if self._backlog.nodes else None
        if self._last in self._plan.barriers:
            self._backlog.launch_all()
        self._graph_size = _captured_nodes(self._plan.device)

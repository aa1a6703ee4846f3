"""Sends a recorded step's linear layers to our kernel. Watching every call is slow, but a graph pays that only once."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastpatch.ops.matvec import MOST_LAYERS, Layer, matvec

# By a layer's place in the step, the layers after it that took the same input: k and v after q, up after gate.
Followers = dict[int, list[Layer]]


def _is_same(layer: Layer, other: Layer) -> bool:
    return layer[0] is other[0] and layer[1] is other[1]


class DecodeProducts(TorchFunctionMode):
    """Watches one run of a step. It computes the followers that earlier runs noted in their leader's launch.

    That is only a guess: a result is handed out if the very same operands are asked for next, unchanged.
    """

    def __init__(self, followers: Followers) -> None:
        super().__init__()
        self._followers, self._calls = followers, 0
        self._input: Any = None
        self._leader = self._version = 0
        self._ready: list[tuple[Layer, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter, unlike a weight that the step has just computed, is safe to read early.
        if func is F.linear and not kwargs and type(args[0]) is Tensor and type(args[1]) is nn.Parameter:
            self._calls += 1
            return self._linear(args[0], (args[1], args[2] if len(args) > 2 else None))
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Any, layer: Layer) -> Tensor:
        is_own = layer[1] is None or type(layer[1]) is nn.Parameter
        if is_own and x is self._input and x._version == self._version and self._calls - self._leader < MOST_LAYERS:
            self._followers[self._leader].append(layer)
            if self._ready and _is_same(self._ready[0][0], layer):
                return self._ready.pop(0)[1]
            return matvec(x, [layer])[0]
        followers = self._followers.get(self._calls, [])
        out, *others = matvec(x, [layer, *followers])
        self._leader, self._input, self._version = self._calls, x, x._version
        self._followers[self._leader], self._ready = [], list(zip(followers, others, strict=True))
        return out

"""Runs of a layer whose results may be thrown away. Such a run must leave no mark on a checkpoint or a random stream.

Gradient checkpointing counts the tensors that autograd saves, and expects its second run to save the same ones.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastpatch.graphs import recording


def saving_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The functions with which autograd would pack and unpack a saved tensor now, as a checkpoint sets them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) if torch.is_grad_enabled() else None


def saving_nothing() -> AbstractContextManager[Any]:
    """For a run that will have no backward pass."""
    return saved_tensors_hooks(lambda _: None, lambda _: None) if torch.is_grad_enabled() else contextlib.nullcontext()  # type: ignore[arg-type, return-value]


class Attempt:
    """Keeps what autograd saves inside from the hooks around it, until `commit` hands that on."""

    def __init__(self) -> None:
        self._outer = saving_hooks()
        self._boxes: list[list[Any]] = []  # each has a function that unpacks, and its argument

    def __enter__(self) -> "Attempt":
        if self._outer:
            boxes = self._boxes

            def pack(x: Tensor) -> list[Any]:
                boxes.append([_same, x if x.is_leaf else x.detach()])  # A result itself would hold its own node.
                return boxes[-1]

            self._hooks = saved_tensors_hooks(pack, lambda box: box[0](box[1]))
            self._hooks.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._outer:
            self._hooks.__exit__(*failure)

    def commit(self) -> None:
        """It may raise, as a checkpoint ends its second run in that way."""
        if self._outer:
            pack, unpack = self._outer
            boxes, self._boxes[:] = self._boxes.copy(), []
            with torch.no_grad():
                for box in boxes:
                    box[:] = unpack, pack(box[1])


def _same(x: Tensor) -> Tensor:
    return x


class RandomState:
    """That of a device when this was made, if the layer `may_draw`. A capture has no state to go back to."""

    def __init__(self, device: torch.device, *, may_draw: bool) -> None:
        is_known = may_draw and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        self._device, self._state = device, recording.generator_of(device).get_state() if is_known else None

    def repeated(self) -> AbstractContextManager[None]:
        """Draws inside begin at this state again, and leave the stream where it is."""
        return contextlib.nullcontext() if self._state is None else recording.drawing_again(self._device, self._state)

    def restore(self) -> None:
        if self._state is not None:
            recording.generator_of(self._device).set_state(self._state)

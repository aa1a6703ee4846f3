"""Small copies between the host and a device that do not wait for the work queued on it."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes a tensor, or lists of numbers."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=dtype, device="cpu")
    return values.to(device, dtype, non_blocking=device.type == "cuda")


class Download:
    """Brings one tensor at a time to the host. They all have the same shape and dtype."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._arrival = None if self._stream is None else torch.cuda.Event()
        self._copy: Tensor | None = None

    def start(self, tensor: Tensor) -> None:
        if self._arrival is None:
            self._copy = tensor
            return
        if self._copy is None:
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copy.copy_(tensor, non_blocking=True)
        self._arrival.record(self._stream)

    def wait(self) -> list[Any]:
        """Waits for the copy, but not for what was queued after it."""
        assert self._copy is not None
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()

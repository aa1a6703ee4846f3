"""Times a call, and measures how fast the device copies and multiplies."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

COPIED_BYTES = 2**28  # several times the largest caches
LONG_ENOUGH = 0.02  # seconds, for launches and timers not to count
_REPEATS = 8
_MATRIX_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)


def seconds(call: Callable[[], Any], device: torch.device, repeats: int = 1) -> float:
    """The time of one call, until the device has finished it."""
    synchronize = partial(torch.accelerator.synchronize, device) if device.type != "cpu" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def copy_speed(device: torch.device) -> float:
    """Bytes a second, read and written."""
    source, target = torch.ones(2, COPIED_BYTES // 4, dtype=torch.float32, device=device)
    return 2 * source.nbytes / _fastest(partial(target.copy_, source), device)


def matmul_speed(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second. The matrices grow until a product takes a while, as devices differ ten-thousandfold."""
    speeds = []
    for size in _MATRIX_SIZES:
        x = torch.randn(size, size, dtype=dtype, device=device)
        taken = _fastest(partial(torch.nn.functional.linear, x, x), device)
        speeds.append(2 * size**3 / taken)
        if _REPEATS * taken > LONG_ENOUGH:
            break
    return max(speeds)


def _fastest(call: Callable[[], Any], device: torch.device) -> float:
    repeats = 1 if min(seconds(call, device) for _ in range(2)) > LONG_ENOUGH else _REPEATS
    return min(seconds(call, device, repeats) for _ in range(3))

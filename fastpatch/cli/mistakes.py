"""Tells the user's mistakes, which get one line, from faults of fastpatch, which keep their traceback."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from fastpatch.cli.output import first_line


@contextlib.contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """For code that is not ours: whatever it raises becomes a ValueError."""
    try:
        yield
    except Exception as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it has Python code of its own; pass --trust-remote-code if you trust it"
        elif not isinstance(error, ValueError | OSError | ImportError | RuntimeError):  # these speak for themselves
            cause = f"{type(error).__name__}: {cause}"
        raise ValueError(f"{prefix}: {cause}") from error


def of_stock() -> contextlib.AbstractContextManager[None]:
    return prefixed("the model fails without fastpatch too")


@contextlib.contextmanager
def within_memory(device: torch.device, cure: str) -> Iterator[None]:
    """Turns running out of memory into a ValueError that gives the cure."""
    try:
        with _host_memory_capped() if device.type == "cpu" else contextlib.nullcontext():
            yield
    except Exception as error:
        if full := _full_device(error, device):
            raise ValueError(f"out of memory on {full}: {cure}") from error
        raise


def _full_device(error: BaseException | None, device: torch.device) -> str | None:
    """Which device ran out of memory, if that is what caused this error."""
    if error is None:
        return None
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("CPUAllocator", "std::bad_alloc")):
        return "cpu"  # for which torch raises a plain RuntimeError
    return str(device) if isinstance(error, torch.OutOfMemoryError) else _full_device(error.__cause__, device)


@contextlib.contextmanager
def _host_memory_capped() -> Iterator[None]:
    """Linux grants more memory than it has, and kills the process that uses it. Under a limit, allocation fails."""
    if sys.platform != "linux":
        yield
        return
    import resource

    import psutil  # accelerate needs it too

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + psutil.virtual_memory().available + psutil.swap_memory().free
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

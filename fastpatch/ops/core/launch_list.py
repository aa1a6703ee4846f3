"""Repeats the launches of some code on other tensors, with one call into the library and no Python between them.

An op takes part by allocating with `new_empty` and launching with `launch`. If a launch or a result uses any other
memory, such as a copy that torch has made, the code has done more than its launches, and no list comes of it.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.operands import storage_of

# A list holds all its buffers at once. Launches that fill more than this keep the GPU busy without one.
MOST_BYTES = 2**27
_MORE_IN_TRAINING = 8  # There the host has more to do for a launch, and most of the buffers would be held anyway.
_ALIGNMENT = 256  # of a buffer within the scratch memory

_recording: "ContextVar[LaunchList | None]" = ContextVar("fastpatch_launch_list", default=None)


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Memory on the device of `like` that only `launch` will write."""
    x = like.new_empty(shape, dtype=dtype)
    if recording := _recording.get():
        recording.add_buffer(x)
    return x


def launch(kernel: Callable[..., Any], *args: Any) -> None:
    kernel(*args)
    if recording := _recording.get():
        recording.add_call((kernel, *args))


class _Result(NamedTuple):
    source: int  # its place among the inputs, and then the buffers that a run hands out
    view: tuple[Sequence[int], Sequence[int], int] | None  # its shape, strides and offset, unless it is all of that


class LaunchList:
    """Records the code inside its `with` block, which reads no tensors but the `inputs`, and ends with `finish`."""

    def __init__(self, *inputs: Tensor, trains: bool = False) -> None:
        self._most_bytes = MOST_BYTES * (_MORE_IN_TRAINING if trains else 1)
        self._run: Callable[..., bool] | None = None
        self._inputs, self._buffers, self._nbytes = inputs, list[Tensor](), 0
        self._calls: list[tuple[Any, ...]] = []
        if torch._C._len_torch_dispatch_stack() or torch.is_grad_enabled():  # A mode, or autograd, must see each op.
            self._let_go()

    def __enter__(self) -> "LaunchList":
        self._token = _recording.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _recording.reset(self._token)
        del self._token
        self._let_go()

    def _let_go(self) -> None:
        """Ends the recording, and frees its tensors."""
        self._inputs, self._buffers, self._calls = (), [], []

    def add_buffer(self, x: Tensor) -> None:
        self._nbytes += x.nbytes
        if self._inputs and self._nbytes <= self._most_bytes and x.device == self._inputs[0].device:
            self._buffers.append(x)
        else:
            self._let_go()

    def add_call(self, call: tuple[Any, ...]) -> None:
        if self._inputs:
            self._calls.append(call)

    def finish(self, *results: Tensor) -> None:
        is_untouched = all(x.is_inference() or not x._version for x in self._buffers)  # by any kernel of torch's
        if not (self._calls and is_untouched):
            return
        kept = set(map(storage_of, results))
        handed_out = [x for x in self._buffers if storage_of(x) in kept]
        scratch = [x for x in self._buffers if storage_of(x) not in kept]
        sources = [*self._inputs, *handed_out]
        storages = list(map(storage_of, sources))
        self._results: list[_Result] = []
        for x in results:
            if storages.count(storage_of(x)) != 1 or sources[at := storages.index(storage_of(x))].dtype is not x.dtype:
                return
            view = x.shape, x.stride(), int(x.storage_offset() - sources[at].storage_offset())
            self._results.append(_Result(at, None if x is sources[at] else view))
        offsets, self._scratch_bytes = [], 0
        for x in scratch:
            offsets.append(self._scratch_bytes)
            self._scratch_bytes += x.nbytes + -x.nbytes % _ALIGNMENT
        self._handed_out = [(x.shape, x.dtype) for x in handed_out]
        self._run = kernels.bind_launches(sources, scratch, offsets, self._calls)

    def run(self, *inputs: Tensor) -> list[Tensor] | None:
        """The results for these inputs. None if there is no list, no memory for it, or it was for other layouts."""
        if self._run is None:
            return None
        allocate = inputs[0].new_empty
        try:
            sources = *inputs, *[allocate(shape, dtype=dtype) for shape, dtype in self._handed_out]
            scratch = allocate(self._scratch_bytes, dtype=torch.uint8) if self._scratch_bytes else inputs[0]
        except torch.OutOfMemoryError:  # The code itself needs less, as it lets each buffer go after its last use.
            return None
        if not self._run(*sources, scratch):
            return None
        return [_viewed(sources[at], *view) if view else sources[at] for at, view in self._results]


def _viewed(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)

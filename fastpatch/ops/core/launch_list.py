"""Repeats the launches of some code on other tensors, with one call into the library and no Python between them.

An op takes part by allocating with `new_empty` and launching with `launch`. If a launch or a result uses any other
memory, such as a copy that torch has made, the code has done more than its launches, and no list comes of it.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.library import kernels
from fastpatch.ops.core.operands import byte_span

# A list holds all its scratch memory while it runs. Launches that need more than this keep the GPU busy without one.
MOST_BYTES = 2**27
_MORE_IN_TRAINING = 8  # There the host has more to do for each launch.
_ALIGNMENT = 256  # of a buffer within the scratch memory
# Scratch of this size is allocated by itself, so that torch can serve it from the blocks that other tensors have left.
_LARGE_BYTES = 2**22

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
        recording.add_launch((kernel, *args))


class _Result(NamedTuple):
    source: int  # its place among the inputs, and then the buffers that a run hands out
    view: tuple[Sequence[int], Sequence[int], int] | None  # its shape, strides and offset, unless it is all of that


@dataclass(eq=False)
class _Buffer:
    """Memory from `new_empty`. Its life is counted in launches."""

    storage: "weakref.ref[torch.UntypedStorage]"
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int
    born: int
    freed: float = math.inf


def _shared_slots(scratch: Sequence[_Buffer]) -> list[list[_Buffer]]:
    """Buffers whose lives do not overlap share a slot, as they may have shared memory in the recording."""
    slots: list[list[_Buffer]] = []
    for buffer in scratch:
        free = [x for x in slots if x[-1].freed <= buffer.born and buffer.nbytes <= x[0].nbytes <= 4 * buffer.nbytes]
        if free:
            min(free, key=lambda slot: slot[0].nbytes).append(buffer)
        else:
            slots.append([buffer])
    return slots


def _bounds_of(x: Tensor) -> list[int]:
    return [x.data_ptr(), x.data_ptr() + len(byte_span(x))]


class LaunchList:
    """Records the code inside its `with` block, which reads no tensors but the `inputs`, and ends with `finish`.

    It keeps no buffer alive, so a recording needs no more memory than the code itself.
    """

    _inputs: Sequence[Tensor]  # empty unless it is recording
    _bounds: list[int]  # two addresses for each input, and then for each buffer
    _buffers: list[_Buffer]
    _launches: list[Any]

    def __init__(self, *inputs: Tensor, trains: bool = False) -> None:
        self._most_bytes = MOST_BYTES * (_MORE_IN_TRAINING if trains else 1)
        self._run: Callable[..., bool] | None = None
        self._let_go()
        if not (torch._C._len_torch_dispatch_stack() or torch.is_grad_enabled()):  # Those must see each op.
            self._inputs, self._bounds = inputs, [address for x in inputs for address in _bounds_of(x)]

    def __enter__(self) -> "LaunchList":
        self._token = _recording.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _recording.reset(self._token)
        del self._token
        self._let_go()

    def _let_go(self) -> None:
        """Ends the recording."""
        self._inputs, self._bounds, self._buffers, self._launches = (), [], [], []

    def _note_freed_buffers(self) -> None:
        for at, buffer in enumerate(self._buffers, len(self._inputs)):
            if buffer.freed == math.inf and buffer.storage() is None:
                buffer.freed, self._bounds[2 * at : 2 * at + 2] = len(self._launches), (0, -1)

    def add_buffer(self, x: Tensor) -> None:
        if self._inputs and x.device == self._inputs[0].device:
            self._note_freed_buffers()
            self._buffers.append(
                _Buffer(weakref.ref(x.untyped_storage()), x.shape, x.dtype, x.nbytes, len(self._launches))
            )
            self._bounds += x.data_ptr(), x.data_ptr() + x.nbytes
        else:
            self._let_go()

    def add_launch(self, call: tuple[Any, ...]) -> None:
        if self._inputs:
            self._note_freed_buffers()
            noted = self._are_untouched(call) and kernels.note_launch(call, self._bounds)
            self._launches.append(noted) if noted else self._let_go()

    def _are_untouched(self, values: Sequence[Any]) -> bool:
        """Whether no kernel of torch's has written a buffer among these. Inference mode keeps no count of that."""
        written = [x for x in values if isinstance(x, Tensor) and not x.is_inference() and x._version]
        return not any(x.untyped_storage() is buffer.storage() for x in written for buffer in self._buffers)

    def finish(self, *results: Tensor) -> None:
        if not (self._launches and self._are_untouched(results)):
            return
        self._note_freed_buffers()
        kept = [x.untyped_storage() for x in results]
        handed_out = [buffer for buffer in self._buffers if any(buffer.storage() is storage for storage in kept)]
        sources: list[tuple[Any, ...]] = [(x.untyped_storage(), x.dtype, x.storage_offset()) for x in self._inputs]
        sources += [(buffer.storage(), buffer.dtype, 0) for buffer in handed_out]
        layouts = [*((x.shape, x.stride()) for x in self._inputs), *((x.shape, None) for x in handed_out)]
        self._results: list[_Result] = []
        for x, storage in zip(results, kept, strict=True):
            found = [at for at, source in enumerate(sources) if source[0] is storage]
            if len(found) != 1 or sources[at := found[0]][1] is not x.dtype:
                return
            view = x.shape, x.stride(), int(x.storage_offset() - sources[at][2])
            is_whole = (x.shape, None if x.is_contiguous() and at >= len(self._inputs) else x.stride()) == layouts[at]
            self._results.append(_Result(at, None if is_whole and not view[2] else view))
        self._allocations = [(x.shape, x.dtype) for x in handed_out]
        places = {buffer: (at, 0) for at, buffer in enumerate(handed_out, len(self._inputs))}
        slots = _shared_slots([buffer for buffer in self._buffers if buffer not in places])
        if sum(slot[0].nbytes for slot in slots) <= self._most_bytes:
            places |= self._places_of(slots)
            numbers = [*((at, 0) for at in range(len(self._inputs))), *map(places.__getitem__, self._buffers)]
            self._run = kernels.bind_launches(self._inputs, [*itertools.chain(*numbers)], self._launches)

    def _places_of(self, slots: list[list[_Buffer]]) -> dict[_Buffer, tuple[int, int]]:
        """Adds their allocations. The small ones share the last of those."""
        places: dict[_Buffer, tuple[int, int]] = {}
        small_bytes = 0
        for slot in sorted(slots, key=lambda slot: -slot[0].nbytes):
            places |= dict.fromkeys(slot, (len(self._inputs) + len(self._allocations), small_bytes))
            if (nbytes := slot[0].nbytes) >= _LARGE_BYTES:
                self._allocations.append((torch.Size([nbytes]), torch.uint8))
            else:
                small_bytes += nbytes + -nbytes % _ALIGNMENT
        if slots and min(slot[0].nbytes for slot in slots) < _LARGE_BYTES:
            self._allocations.append((torch.Size([small_bytes]), torch.uint8))
        return places

    def run(self, *inputs: Tensor) -> list[Tensor] | None:
        """The results for these inputs. None if there is no list, no memory for it, or it was for other layouts."""
        if self._run is None:
            return None
        allocate = inputs[0].new_empty
        try:
            sources = *inputs, *[allocate(shape, dtype=dtype) for shape, dtype in self._allocations]
        except torch.OutOfMemoryError:  # The code itself needs less, as it lets each buffer go after its last use.
            return None
        if not self._run(*sources):
            return None
        return [_viewed(sources[at], *view) if view else sources[at] for at, view in self._results]


def _viewed(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)

"""Turns the launches that some code makes into a program.

A Recorder lies beneath all other modes, so it sees what really runs, after any fusion. It describes each tensor as a
view of an input or of memory that the code has allocated, and keeps none of the latter alive. Any other tensor is older
than the code, and stays in the program as a constant.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fastpatch.ops.core.dispatch import Interceptor, is_plain_strided
from fastpatch.ops.core.operands import ALLOCATIONS, byte_span, storage_of, tensors_in, written_by
from fastpatch.programs.program import Instruction, Program
from fastpatch.programs.templates import Operand, UnknownValue, template_of

Result = TypeVar("Result")
_NEVER_REPEATED = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_active: "ContextVar[Recorder | None]" = ContextVar("fastpatch_recorder", default=None)


def _view_of(buffer: int, x: Tensor, offset: int = 0) -> Operand:
    return Operand(buffer, x.dtype, tuple(x.shape), x.stride(), offset)


class Draft:
    """A program that is being recorded."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.is_spoiled = False
        self._input_count, self._buffers = len(inputs), [_view_of(*pair) for pair in enumerate(inputs)]
        self._instructions: list[Instruction] = []
        self._input_spans: dict[int, list[tuple[int, range]]] = {}  # by storage
        for buffer, x in enumerate(inputs):
            self._input_spans.setdefault(storage_of(x), []).append((buffer, byte_span(x)))
        self._made = weakref.WeakKeyDictionary[UntypedStorage, tuple[int, int]]()  # its buffer, and where that starts
        self._unallocated: dict[int, torch.device] = {}  # buffers that nothing has used yet

    def add_buffer(self, x: Tensor, *, is_unwritten: bool) -> int:
        """One that is unwritten is allocated just before its first use, or never."""
        buffer = len(self._buffers)
        self._buffers.append(_view_of(buffer, x))
        self._made[x.untyped_storage()] = buffer, byte_span(x).start
        if is_unwritten:
            self._unallocated[buffer] = x.device
        return buffer

    def _placeholder_for(self, x: Tensor) -> Operand | Tensor:
        if not is_plain_strided(x) and (not isinstance(x, torch.nn.Parameter) or hasattr(x, "__tensor_flatten__")):
            raise UnknownValue(type(x).__name__)
        span = byte_span(x)
        if made := self._made.get(x.untyped_storage()):
            buffer, start = made
            if device := self._unallocated.pop(buffer, None):
                _, dtype, shape, strides, _ = self._buffers[buffer]
                arguments = (shape, strides), {"dtype": dtype, "device": device}
                self._instructions.append(Instruction(torch.empty_strided, arguments, (buffer,)))
            return _view_of(buffer, x, span.start - start)
        if not (inputs := self._input_spans.get(storage_of(x))):
            return x
        around = {
            whole.start: buffer for buffer, whole in inputs if whole.start <= span.start <= span.stop <= whole.stop
        }
        if len(around) != 1:
            raise UnknownValue("a view that no single input holds")
        ((start, buffer),) = around.items()
        return _view_of(buffer, x, span.start - start)

    def template_of(self, value: Any) -> Any:
        try:
            return template_of(value, self._placeholder_for)
        except UnknownValue:
            self.is_spoiled = True
            return None

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Takes a call that has just run."""
        arguments, returned = self.template_of((args, kwargs)), tensors_in([result])
        written = written_by(function, args, kwargs)
        self.is_spoiled |= not all(map(is_plain_strided, returned))
        self.is_spoiled |= any(isinstance(self.template_of(x), Tensor) for x in written)  # a constant is no scratch
        if not self.is_spoiled:
            given = {storage_of(x) for x in tensors_in((*args, *kwargs.values()))}
            are_new = [storage_of(x) not in given and x.untyped_storage() not in self._made for x in returned]
            pairs = zip(returned, are_new, strict=True)
            results = tuple(self.add_buffer(x, is_unwritten=False) if is_new else None for x, is_new in pairs)
            self._instructions.append(Instruction(function, arguments, results))

    def finish(self, result: Any) -> Program | None:
        """None if the code did more than a program can."""
        template = self.template_of(result)
        return None if self.is_spoiled else Program(self._instructions, template, self._buffers, self._input_count)


class Recorder(Interceptor):
    """Lists the kind of each launch, and adds the launch itself to the `draft`, while there is one."""

    def __init__(self, launched: list[Any]) -> None:
        super().__init__()
        self.launched = launched
        self.draft: Draft | None = None
        self._is_in_a_launch = False

    def __enter__(self) -> "Recorder":
        self._token = _active.set(self)
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        _active.reset(self._token)
        super().__exit__(*failure)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_in_a_launch or not isinstance(func, OpOverload):
            return self.launch(func, args, kwargs)
        if self.draft and not _NEVER_REPEATED.isdisjoint(func.tags):
            self.draft.is_spoiled = True
        if func.overloadpacket in ALLOCATIONS:
            return note_allocation(func(*args, **kwargs))
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        return func(*args, **kwargs) if is_view else self.launch(func, args, kwargs)

    def launch(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call. What it calls in turn is a part of it."""
        if self._is_in_a_launch:
            return function(*args, **kwargs)
        self._is_in_a_launch = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_in_a_launch = False
        self.launched.append((getattr(function, "__func__", function), type(args[0]) if args else None))
        if self.draft and not self.draft.is_spoiled:
            with torch._C.DisableTorchFunction():
                self.draft.add(function, args, kwargs, result)
        return result


def launch(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls a function that hands tensors straight to our kernels, which no mode would see."""
    if (recorder := _active.get()) is None:
        return function(*args, **kwargs)
    if _get_current_dispatch_mode() is not recorder:
        return recorder.launch(function, args, kwargs)
    with _pop_mode_temporarily():
        return recorder.launch(function, args, kwargs)


@contextlib.contextmanager
def adding_to(draft: Draft) -> Iterator[None]:
    """Inside a Recorder, has the launches that follow go into this draft."""
    recorder = _active.get()
    assert recorder
    recorder.draft = draft
    try:
        yield
    finally:
        recorder.draft = None


def note_allocation(x: Tensor) -> Tensor:
    """Takes new memory that is yet to be written, and returns it."""
    if (recorder := _active.get()) and recorder.draft:
        recorder.draft.add_buffer(x, is_unwritten=True)
    return x


def spoil() -> None:
    """Says that the code which is being recorded, if any, has done something that its launches do not show."""
    if (recorder := _active.get()) and recorder.draft:
        recorder.draft.is_spoiled = True

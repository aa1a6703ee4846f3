"""Turns a list of calls into a program.

A draft describes each tensor as a view of an input or of a buffer that the calls make, and keeps none of the latter
alive. Any other tensor is older than the calls, and stays in the program as a constant.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.ops.core.dispatch import is_plain_strided
from fastpatch.ops.core.operands import byte_span, storage_of
from fastpatch.programs.program import Instruction, Program
from fastpatch.programs.templates import Operand, UnknownValue, template_of


def _view_of(buffer: int, x: Tensor, offset: int = 0) -> Operand:
    return Operand(buffer, x.dtype, tuple(x.shape), x.stride(), offset)


class Draft:
    """If it `is_spoiled`, its program would not do on other inputs all that the calls would."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.is_spoiled = False
        self._input_count, self._buffers = len(inputs), [_view_of(*pair) for pair in enumerate(inputs)]
        self._devices = [x.device for x in inputs]
        self._instructions: list[Instruction] = []
        self._input_spans: dict[int, list[tuple[int, range]]] = {}  # by storage
        for buffer, x in enumerate(inputs):
            self._input_spans.setdefault(storage_of(x), []).append((buffer, byte_span(x)))
        self._made = weakref.WeakKeyDictionary[UntypedStorage, tuple[int, int]]()  # its buffer, and where that starts

    def add_buffer(self, x: Tensor) -> None:
        """Makes a new buffer of `x`, unless it lies in one already."""
        if x.untyped_storage() not in self._made and storage_of(x) not in self._input_spans:
            self._made[x.untyped_storage()] = len(self._buffers), byte_span(x).start
            self._buffers.append(_view_of(len(self._buffers), x))
            self._devices.append(x.device)

    def add_stand_in(self, stand_in: Tensor, x: Tensor) -> None:
        """From now on, calls may name `x` by another tensor of its layout."""
        self.add_buffer(x)
        if type(operand := self._placeholder_for(x)) is Operand:
            self._made[stand_in.untyped_storage()] = operand.buffer, -operand.offset

    def _placeholder_for(self, x: Tensor) -> Operand | Tensor:
        if not is_plain_strided(x) and (not isinstance(x, torch.nn.Parameter) or hasattr(x, "__tensor_flatten__")):
            raise UnknownValue(type(x).__name__)
        if made := self._made.get(x.untyped_storage()):
            return _view_of(made[0], x, int(x.storage_offset()) * x.itemsize - made[1])
        if not (inputs := self._input_spans.get(storage_of(x))):
            return x
        span = byte_span(x)
        around = {
            whole.start: buffer for buffer, whole in inputs if whole.start <= span.start <= span.stop <= whole.stop
        }
        if len(around) != 1:
            self.is_spoiled = True
            return x
        ((start, buffer),) = around.items()
        return _view_of(buffer, x, span.start - start)

    def _template_of(self, value: Any) -> Any:
        try:
            return template_of(value, self._placeholder_for)
        except UnknownValue:
            self.is_spoiled = True
            return None

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, dict[str, Any]],
        returned: Sequence[Tensor | None],
        outputs: Sequence[Tensor] = (),
        changed: Sequence[Tensor] = (),
    ) -> None:
        """Takes a call, with the new tensors that it returns or is given to fill, and older ones that it changes."""
        for x in (*returned, *outputs):
            if x is not None:
                self.add_buffer(x)
        self.is_spoiled |= any(isinstance(self._template_of(x), Tensor) for x in changed)  # A constant is no scratch.
        results, filled = (tuple(map(self._template_of, tensors)) for tensors in (returned, outputs))
        self._instructions.append(Instruction(name, function, self._template_of(arguments), results, filled))

    def finish(self, result: Any) -> Program:
        return Program(self._instructions, self._template_of(result), self._buffers, self._devices, self._input_count)

"""A list of launches over numbered buffers. The first buffers are its inputs, and its instructions make the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.operands import tensors_in
from fastpatch.programs.templates import Operand, build, operands_in


class Instruction(NamedTuple):
    """One call of an operator, torch's or ours, or of a function that launches our kernels."""

    function: Callable[..., Any]
    arguments: Any  # a template of the positional and the keyword arguments
    results: tuple[int | None, ...]  # for each tensor that it returns, the buffer that this becomes, if it is new


@dataclass
class Program:
    """It serves any inputs that have the layouts of those on which it was recorded."""

    instructions: list[Instruction]
    result: Any  # a template
    buffers: list[Operand]  # each buffer as a whole
    input_count: int

    def __post_init__(self) -> None:
        last_uses: dict[int, int] = {}
        for number, (_, arguments, results) in enumerate(self.instructions):
            used = (*(operand.buffer for operand in operands_in(arguments)), *results)
            last_uses.update((buffer, number) for buffer in used if buffer is not None)
        kept = {operand.buffer for operand in operands_in(self.result)}
        self._freed_after: list[list[int]] = [[] for _ in self.instructions]
        for buffer, number in last_uses.items():
            if buffer >= self.input_count and buffer not in kept:
                self._freed_after[number].append(buffer)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Gives the buffers that it has made, with None for those that its result does not need."""
        buffers: list[Any] = [*inputs, *[None] * (len(self.buffers) - len(inputs))]
        tensor_for = self._viewer(buffers)
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():  # autocast's casts are instructions
            for (function, arguments, results), freed in zip(self.instructions, self._freed_after, strict=True):
                args, kwargs = build(arguments, tensor_for)
                for buffer, x in zip(results, tensors_in([function(*args, **kwargs)]), strict=True):
                    if buffer is not None:
                        buffers[buffer] = x
                for buffer in freed:
                    buffers[buffer] = None
        return buffers[self.input_count :]

    def build(self, template: Any, buffers: Sequence[Tensor | None]) -> Any:
        """Builds its result, or a part of that, from its inputs and then the buffers that `run` has made."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return build(template, self._viewer(buffers))

    def _viewer(self, buffers: Sequence[Any]) -> Callable[[Operand], Tensor]:
        def view(operand: Operand) -> Tensor:
            buffer, dtype, shape, strides, offset = operand
            whole = buffers[buffer]
            if operand == self.buffers[buffer]:
                return whole
            start = (whole.storage_offset() * whole.itemsize + offset) // dtype.itemsize
            if dtype is whole.dtype:
                return whole.as_strided(shape, strides, start)
            with torch._C._DisableTorchDispatch():
                return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), start, shape, strides)

        return view

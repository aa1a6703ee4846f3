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

    name: str
    function: Callable[..., Any]
    arguments: Any  # a template of the positional and the keyword arguments
    results: tuple[Operand | None, ...]  # for each tensor that it returns, the buffer that this becomes, if it is new
    outputs: tuple[Operand, ...]  # the buffers among its arguments that it fills


def _is_laid_out_as(x: Tensor, operand: Operand) -> bool:
    if (x.shape, x.dtype) != (operand.shape, operand.dtype):
        return False
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), operand.strides, strict=True))


@dataclass
class Program:
    """It serves any inputs that have the layouts of those on which it was recorded."""

    instructions: list[Instruction]
    result: Any  # a template
    buffers: list[Operand]  # each buffer as a whole
    devices: list[torch.device]  # of each buffer
    input_count: int

    def __post_init__(self) -> None:
        last_uses: dict[int, int] = {}
        for number, (_, _, arguments, results, _) in enumerate(self.instructions):
            last_uses.update((x.buffer, number) for x in (*operands_in(arguments), *results) if x is not None)
        self._kept = {operand.buffer for operand in operands_in(self.result)}
        self._freed_after: list[list[int]] = [[] for _ in self.instructions]
        for buffer, number in last_uses.items():
            if buffer >= self.input_count and buffer not in self._kept:
                self._freed_after[number].append(buffer)

    def __str__(self) -> str:
        """A line for each launch, with the buffers that it makes and reads. An x is an input, and no constant shows."""

        def name_of(buffer: int) -> str:
            return f"x{buffer}" if buffer < self.input_count else f"t{buffer - self.input_count}"

        lines = []
        for name, _, arguments, results, outputs in self.instructions:
            made = dict.fromkeys(x.buffer for x in (*results, *outputs) if x)
            read = dict.fromkeys(x.buffer for x in operands_in(arguments) if x.buffer not in made)
            targets = ", ".join(f"{name_of(buffer)}{list(self.buffers[buffer].shape)}" for buffer in made)
            lines.append(f"{targets} = " * bool(made) + f"{name}({', '.join(map(name_of, read))})")
        return "\n".join(lines)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Gives the buffers that it has made, with None for those that its result does not need."""
        buffers: list[Any] = [*inputs, *[None] * (len(self.buffers) - len(inputs))]
        view = self._viewer(buffers)
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():  # autocast's casts are instructions
            for (_, function, arguments, results, _), freed in zip(self.instructions, self._freed_after, strict=True):
                args, kwargs = build(arguments, view)
                for operand, x in zip(results, tensors_in([function(*args, **kwargs)]), strict=False):
                    if operand is None:
                        continue
                    if buffers[operand.buffer] is None and _is_laid_out_as(x, operand):
                        buffers[operand.buffer] = x.as_strided(*self.buffers[operand.buffer][2:4])
                    else:
                        view(operand).copy_(x)
                for buffer in freed:
                    buffers[buffer] = None
            for buffer in self._kept:  # A buffer that no launch uses may be for a later program to write.
                view(self.buffers[buffer])
        return buffers[self.input_count :]

    def build(self, template: Any, buffers: list[Tensor | None]) -> Any:
        """Builds its result, or a part of that, from its inputs and then the buffers that `run` has made."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return build(template, self._viewer(buffers))

    def _viewer(self, buffers: list[Any]) -> Callable[[Operand], Tensor]:
        """It allocates a buffer at its first use."""

        def view(operand: Operand) -> Tensor:
            buffer, dtype, shape, strides, offset = operand
            if (whole := buffers[buffer]) is None:
                own = self.buffers[buffer]
                whole = torch.empty_strided(own.shape, own.strides, dtype=own.dtype, device=self.devices[buffer])
                buffers[buffer] = whole
            if operand == self.buffers[buffer]:
                return whole
            start = (whole.storage_offset() * whole.itemsize + offset) // dtype.itemsize
            if dtype is whole.dtype:
                return whole.as_strided(shape, strides, start)
            with torch._C._DisableTorchDispatch():
                return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), start, shape, strides)

        return view

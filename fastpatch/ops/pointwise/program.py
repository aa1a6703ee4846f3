"""A program computes one element of a tensor from its index, with no stores on the way. Many share one launch.

Each instruction makes a register, which holds an int64 (bools too) or an fp32 value that is rounded to its dtype. A
Python int or float serves as an operand of the same kind.
"""

import ctypes
import enum
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpatch.ops.core.library import device_problem, kernels
from fastpatch.ops.core.operands import storage_of

TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)  # the kernel's ScalarType
MOST_LENGTH = 88  # registers live in shared memory
_MOST_PROGRAMS, _MOST_INSTRUCTIONS, _CONSTANT = 24, 224, 255


class Op(enum.IntEnum):
    """The kernel's Opcode. The first six take a constant, and the others are torch's functions."""

    ELEMENT, LOAD, STORE, CHECK, COORDINATE, MULTIPLY_ADD, COPY, SELECT, TO_FLOAT, TO_INTEGER = range(10)
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, LESS_EQUAL, EQUAL, AND, OR, XOR = range(10, 22)
    EXP, LOG, LOG1P, SIN, COS, TANH, RSQRT = range(22, 29)


class Register(NamedTuple):
    number: int


Value = Register | int | float


class Instruction(NamedTuple):
    op: Op
    dtype: torch.dtype  # of the result, or of what is compared
    operands: tuple[Register | None, ...]  # None stands for the constant
    constant: Any


class TooLong(Exception):
    """The program needs more registers than the kernel has."""


@dataclass(eq=False)
class Program:
    """It ends with `store`. `out` is contiguous, and no program of its launch may read it."""

    out: Tensor
    instructions: list[Instruction] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._known: dict[Any, Register] = {}
        self.element = self._append(Op.ELEMENT, torch.int64, (), 0)

    def emit(self, op: Op, dtype: torch.dtype, *operands: Value, constant: Any = None) -> Register:
        registers: list[Register | None] = []
        for x in operands:
            if isinstance(x, Register):
                registers.append(x)
            elif constant is None:
                registers.append(None)
                constant = x
            else:
                registers.append(self.emit(Op.COPY, torch.float32 if isinstance(x, float) else torch.int64, x))
        return self._append(op, dtype, tuple(registers), 0 if constant is None else constant)

    def _append(self, op: Op, dtype: torch.dtype, operands: tuple[Register | None, ...], constant: Any) -> Register:
        place = (storage_of(constant), constant.storage_offset()) if isinstance(constant, Tensor) else repr(constant)
        key = op, dtype, operands, place
        if key not in self._known:
            if len(self.instructions) == MOST_LENGTH:
                raise TooLong
            self._known[key] = Register(len(self.instructions))
            self.instructions.append(Instruction(op, dtype, operands, constant))
        return self._known[key]

    def load(self, x: Tensor, offset: Value) -> Register:
        """The value that lies `offset` elements after the first of `x`."""
        return self.emit(Op.LOAD, x.dtype, offset, constant=x)

    def coordinate(self, index: Register, stride: int, size: int) -> Register:
        """index // stride % size, all below 2**32."""
        return self.emit(Op.COORDINATE, torch.int64, index, constant=stride << 32 | size)

    def store(self, value: Value) -> None:
        self.emit(Op.STORE, self.out.dtype, value, constant=self.out)


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and not device_problem(device.index))


def run(programs: Sequence[Program]) -> None:
    """All are on one device."""
    batch: list[Program] = []
    for program in programs:
        length = sum(len(x.instructions) for x in (*batch, program))
        if len(batch) == _MOST_PROGRAMS or length > _MOST_INSTRUCTIONS:
            _launch(batch)
            batch = []
        if program.out.is_cuda:
            batch.append(program)
        else:
            reference(program)
    if batch:
        _launch(batch)


def _launch(programs: list[Program]) -> None:
    code, spans = list[bytes](), list[bytes]()
    for program in programs:
        spans.append(struct.pack("<3i", len(code), len(program.instructions), program.out.numel()))
        code += map(_encoded, program.instructions)
    kernels.interpret(programs[0].out, b"".join(code), b"".join(spans))


def _encoded(instruction: Instruction) -> bytes:
    op, dtype, operands, constant = instruction
    sources = [_CONSTANT if x is None else x.number for x in (*operands, None, None, None)[:3]]
    head = struct.pack("<5B3x", op, TYPES.index(dtype), *sources)
    if isinstance(constant, float):
        return head + struct.pack("<f4x", ctypes.c_float(constant).value)
    return head + struct.pack("<q", constant.data_ptr() if isinstance(constant, Tensor) else constant)


_FUNCTIONS: dict[Op, Callable[..., Tensor]] = {
    Op.COPY: lambda x: x,
    Op.SELECT: lambda condition, a, b: torch.where(condition.bool(), a, b),
    Op.TO_FLOAT: Tensor.float,
    Op.TO_INTEGER: Tensor.long,
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.EQUAL: torch.eq,
}


def reference(program: Program) -> None:
    """Here a register is a vector, with an entry for each element or one for all."""
    registers = [torch.arange(program.out.numel(), device=program.out.device)]
    for op, dtype, operands, constant in program.instructions[1:]:
        kind = torch.float32 if isinstance(constant, float) else torch.int64
        values = [registers[0].new_full((1,), constant, dtype=kind) if x is None else registers[x[0]] for x in operands]
        result = _execute(op, constant, *values)
        if result.is_floating_point():
            result = result.to(dtype).float()
        registers.append(result.long() if result.dtype is torch.bool else result)


def _execute(op: Op, constant: Any, a: Tensor, *others: Tensor) -> Tensor:
    if op is Op.LOAD:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(constant.shape, constant.stride(), strict=True))
        return constant.as_strided((extent,), (1,)).index_select(0, a)
    if op is Op.STORE:
        constant.view(-1).copy_(a)
        return a
    if op is Op.CHECK:
        return torch.arange(constant, device=a.device).index_select(0, a)  # the index itself, or an error
    if op is Op.COORDINATE:
        return a // (constant >> 32) % (constant & 0xFFFFFFFF)
    if op is Op.MULTIPLY_ADD:
        return others[0].add(a, alpha=constant)
    return (_FUNCTIONS.get(op) or getattr(torch, op.name.lower()))(a, *others)

"""What a trace is made of: lines of Python, each of which assigns its variables once."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

VARIABLE = re.compile(r"\b[tsk]\d+\b")  # a tensor, a size or the kernel that an op has chosen


class Kind(enum.Enum):
    COMPUTES = enum.auto()  # tensors
    LAUNCHES = enum.auto()  # one of our ops, which a launch list can hold
    VIEWS = enum.auto()  # a tensor, or copies it at a size where no view will do
    CHANGES = enum.auto()  # a tensor in place
    UPDATES = enum.auto()  # an object that it was given
    DERIVES = enum.auto()  # a value from the layouts of tensors
    GUARDS = enum.auto()

    @property
    def has_effect(self) -> bool:
        return self is Kind.CHANGES or self is Kind.UPDATES

    @property
    def reads_only_layouts(self) -> bool:
        return self is Kind.DERIVES or self is Kind.GUARDS


class Value(NamedTuple):
    """A tensor as the trace saw it. Only a weight has this layout in every call."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    is_contiguous: bool
    is_weight: bool
    requires_grad: bool
    strides: tuple[int, ...] = ()


class Call(NamedTuple):
    """A call that gave new tensors, with a Value for each tensor among its arguments. Patterns match these."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value, ...]

    @property
    def result(self) -> Value:
        return self.results[0]


@dataclass(frozen=True, eq=False)
class Line:
    kind: Kind
    targets: str
    expression: str
    call: Call | None = None
    kinds: frozenset[str] | None = None  # of kernel that the user's options allow it; None for all

    def allows(self, kind: str) -> bool:
        return self.kinds is None or kind in self.kinds

    @property
    def chooses_a_kernel(self) -> bool:
        return self.targets.startswith("k")

    def __str__(self) -> str:
        if self.kind is Kind.GUARDS:
            return f"if not ({self.expression}): raise GuardFailed"
        return f"{self.targets} = {self.expression}" if self.targets else self.expression

    @cached_property
    def assigned(self) -> list[str]:
        return VARIABLE.findall(self.targets)

    @cached_property
    def read(self) -> list[str]:
        return VARIABLE.findall(self.expression)


def with_names(text: str, names: Mapping[str, str]) -> str:
    """With these texts in the place of some variables."""
    return VARIABLE.sub(lambda match: names.get(match[0], match[0]), text)


def needed(lines: Sequence[Line], result: str, *, checks: bool) -> list[Line]:
    """Without the lines whose values nothing reads. Those that read only layouts stay only with `checks`."""
    read, kept = set(VARIABLE.findall(result)), []
    for line in reversed(lines):
        is_wanted = line.kind is Kind.GUARDS or not read.isdisjoint(line.assigned)
        if line.kind.has_effect or (is_wanted and (checks or not line.kind.reads_only_layouts)):
            read.update(line.read)
            kept.append(line)
    return kept[::-1]

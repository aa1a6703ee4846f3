"""Casts and sums that a launch list can hold. One launch casts all of a linear layer's operands."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed
from fastpatch.ops.core.library import kernels

MOST_CASTS = 7  # an input, and three weights with their biases


def _reference(*arguments: Any) -> list[Tensor]:
    """Here and below, the `arguments` are the tensors, with None in the last places, and then the dtype."""
    return [x.to(arguments[-1], copy=True).contiguous() for x in arguments[:-1] if x is not None]


def _allocate(*arguments: Any) -> list[Tensor]:
    return [new_empty(x, x.shape, arguments[-1]) for x in arguments[:-1] if x is not None]


def _launch(*arguments: Any) -> list[Tensor]:
    results = _allocate(*arguments)
    spare = [None] * (MOST_CASTS - len(results))
    launch(kernels.casts, *map(packed, arguments[: len(results)]), *spare, *results, *spare)
    return results


casts = define_op(
    "casts",
    f"(Tensor x0, {''.join(f'Tensor? x{at}, ' for at in range(1, MOST_CASTS))}ScalarType dtype) -> Tensor[]",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `x.to(dtype)`, but for the layout of a result that is a copy."""
    return x if x.dtype is dtype else casts(x, *[None] * (MOST_CASTS - 1), dtype)[0]


def _launch_add(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    launch(kernels.add, packed(a), packed(b), out := new_empty(a, a.shape, dtype))
    return out


def _add_limit(a: Tensor, b: Tensor, _: torch.dtype) -> str | None:
    is_alike = a.shape == b.shape and a.device == b.device and a.is_contiguous() and b.is_contiguous()
    return None if is_alike else "addends of other layouts"


add = define_op(
    "add",
    "(Tensor a, Tensor b, ScalarType dtype) -> Tensor",
    reference=lambda a, b, dtype: (a + b).to(dtype),
    launch=_launch_add,
    allocate=lambda a, _, dtype: new_empty(a, a.shape, dtype),
    limit=_add_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)

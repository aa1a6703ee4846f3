"""Casts a linear layer's operands to one half type in a single launch, where autocast would take one for each."""

from typing import Any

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
    is_listed=True,
)

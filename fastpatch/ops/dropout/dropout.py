"""Dropout as a function of a seed. Its gradient is the same op on the incoming gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed
from fastpatch.ops.core.library import kernels
from fastpatch.ops.dropout.masks import factors


def _reference(x: Tensor, seed: Tensor, site: int, dropped_levels: int) -> Tensor:
    return (factors(seed, site, dropped_levels, x.shape) * x).to(x.dtype)


def _allocate(x: Tensor, seed: Tensor, site: int, dropped_levels: int) -> Tensor:
    return new_empty(x, x.shape)


def _launch(x: Tensor, seed: Tensor, site: int, dropped_levels: int) -> Tensor:
    out = _allocate(x, seed, site, dropped_levels)
    launch(kernels.dropout, packed(x), seed, out, site, dropped_levels)
    return out


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    return dropout(grads[0], saved[0], *settings), None


dropout = define_op(
    "dropout",
    "(Tensor x, Tensor seed, int site, int dropped_levels) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int64},
    gradient=_gradient,
    save=lambda arguments, _: arguments[1:2],
    is_listed=True,
)

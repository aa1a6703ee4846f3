"""Moves tokens between a padded batch and one packed axis, in either direction.

`x` is [1, heads, tokens, size]. `index` is [batch, length], of tokens in `x`, with -1 where the result takes `fill`. It
names no token twice, and `inverse`, which is [1, tokens], says where each went. The result is a contiguous
[batch, heads, length, size].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, Gradients, define_op
from fastpatch.ops.core.layout import aligned
from fastpatch.ops.core.library import kernels

_MOST_PACKS = 2**31 - 1


def _reference(x: Tensor, index: Tensor, _: Tensor, fill: float) -> Tensor:
    return x[0, :, index.clamp(min=0)].masked_fill(index[..., None] < 0, fill).transpose(0, 1).contiguous()


def _allocate(x: Tensor, index: Tensor, *_: object) -> Tensor:
    return x.new_empty((len(index), x.shape[1], index.shape[1], x.shape[3]))


def _launch(x: Tensor, index: Tensor, _: Tensor, fill: float) -> Tensor:
    kernels.take_tokens(aligned(x), index.contiguous(), out := _allocate(x, index), fill)
    return out


def _limit(x: Tensor, index: Tensor, *_: object) -> str | None:
    nbytes = x.shape[3] * x.element_size()  # Under torch.compile it is symbolic, which divmod does not take.
    fits = x.is_floating_point() and nbytes % 16 == 0 and 0 < index.numel() * x.shape[1] * nbytes // 16 <= _MOST_PACKS
    return None if fits else "such tokens"


def _gradient(saved: Sequence[Any], _: Sequence[Any], grads: Sequence[Tensor], __: Sequence[bool]) -> Gradients:
    index, inverse = saved
    return take_tokens(grads[0].transpose(0, 1).flatten(1, 2)[None], inverse, index.reshape(1, -1), 0.0), None, None


take_tokens = define_op(
    "take_tokens",
    "(Tensor x, Tensor index, Tensor inverse, float fill) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.int32},
    gradient=_gradient,
    save=lambda arguments, _: arguments[1:3],
    limit=_limit,
    falls_back_by_design=lambda *_: True,
)

"""Changes between channels first and channels last in a half type, at the speed of a copy. It has no gradient.

The op swaps the last two axes of [batch, rows, columns], and may add a `bias` for each column and a `residual` that is
shaped like the result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import packed, packed_or_none
from fastpatch.ops.core.library import kernels

_TAPS, _MOST_VALUES = 9, 2**34


def _limit(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> str | None:
    _, rows, columns = x.shape
    fits = rows % 8 == 0 and (columns % 8 == 0 or (columns == _TAPS and bias is None and residual is None))
    return None if fits and x.numel() < _MOST_VALUES else f"a shape of {tuple(x.shape)}"


def _reference(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    turned = (x if bias is None else x + bias).transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return turned if residual is None else turned.add_(residual)


def _allocate(x: Tensor, *_: object) -> Tensor:
    return new_empty(x, (x.shape[0], x.shape[2], x.shape[1]))


def _launch(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    launch(kernels.transpose, packed(x), packed_or_none(bias), packed_or_none(residual), out := _allocate(x))
    return out


transpose = define_op(
    "transpose",
    "(Tensor x, Tensor? bias, Tensor? residual) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=HALF_TYPES,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)


def channels_first(x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """A contiguous copy of [batch, channels, ...], plus the others. It is quick if `x` has its channels last."""
    return transpose(x.flatten(2).transpose(1, 2), bias, residual if residual is None else residual.flatten(2)).view(
        x.shape
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """F.conv2d with a 3 x 3 weight and a padding of 1, plus a residual, for contiguous tensors.

    cuDNN's tensor-core kernels want the channels last, and its own change of a weight takes longer than a small image's
    convolution. No changed weight is kept, as that would double their memory and could go stale.
    """
    x, weight = (transpose(t.flatten(2), None, None).transpose(1, 2).view(t.shape) for t in (x, weight))
    return channels_first(F.conv2d(x, weight, None, 1, 1), bias, residual)

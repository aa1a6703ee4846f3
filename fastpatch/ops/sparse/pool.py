"""The mean of each block of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.checks import check_float_tensor, check_same_device, check_size, check_tensor
from fastpatch.ops.core.dispatch import FLOAT_TYPES, define_op
from fastpatch.ops.core.layout import contiguous, with_dense_rows
from fastpatch.ops.core.library import kernels


def block_mean_pool(x: Tensor, block_size: int = 64, mean: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """Averages [b, s, h, d] over blocks of tokens, giving [b, h, ceil(s / block_size), d] in x's dtype.

    `mean` ([b, h, d] or [b, 1, h, d]) is subtracted. `mask` ([b, s], true or non-zero for real tokens) leaves padding
    out. Each block divides by its own count, and one without real tokens gives zeros.
    """
    check_float_tensor("x", x)
    if x.dim() != 4:
        raise ValueError(f"x: expected shape [batch, tokens, heads, head size], got {tuple(x.shape)}")
    check_size("block_size", block_size)
    batch, length, heads, size = x.shape
    if mean is not None:
        check_float_tensor("mean", mean)
        check_same_device("mean", mean, x)
        if mean.shape != ((batch, 1, heads, size) if mean.dim() == 4 else (batch, heads, size)):
            expected = f"{(batch, heads, size)} or {(batch, 1, heads, size)}"
            raise ValueError(f"mean: expected shape {expected}, got {tuple(mean.shape)}")
        mean = mean.reshape(batch, heads, size)
    if mask is not None:
        check_tensor("mask", mask)
        check_same_device("mask", mask, x)
        if mask.is_floating_point() or mask.is_complex():  # an additive mask would be read the wrong way round
            raise TypeError(f"mask: expected a bool or integer dtype, got {mask.dtype}")
        if mask.shape != (batch, length):
            raise ValueError(f"mask: expected shape {(batch, length)}, got {tuple(mask.shape)}")
        mask = mask.bool()
    return _pool(x, mean, mask, int(block_size))


def _block_sums(x: Tensor, block_size: int) -> Tensor:
    """Sums axis 1 of [b, s, h, d] by blocks."""
    blocks = (x.shape[1] + block_size - 1) // block_size
    block_size = min(block_size, x.shape[1])
    if padding := blocks * block_size - x.shape[1]:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x.unflatten(1, (blocks, block_size)).sum(2, dtype=torch.promote_types(x.dtype, torch.float32))


def _counts(x: Tensor, mask: Tensor | None, length: int, block_size: int) -> Tensor:
    """The real tokens in each block, [b or 1, 1, blocks, 1]."""
    real = x.new_ones((1, length), dtype=torch.bool) if mask is None else mask
    return _block_sums(real[:, :, None, None], block_size).transpose(1, 2)


def _reference(x: Tensor, mean: Tensor | None, mask: Tensor | None, block_size: int) -> Tensor:
    counts = _counts(x, mask, x.shape[1], block_size)
    real = x if mask is None else x.where(mask[:, :, None, None], 0)
    pooled = _block_sums(real, block_size).transpose(1, 2) / counts.clamp(min=1)
    if mean is not None:
        pooled = (pooled - mean[:, :, None]).where(counts > 0, 0)
    return pooled.to(x.dtype).contiguous()


def _allocate(x: Tensor, mean: Tensor | None, mask: Tensor | None, block_size: int) -> Tensor:
    batch, length, heads, size = x.shape
    return x.new_empty((batch, heads, (length + block_size - 1) // block_size, size))


def _launch(x: Tensor, mean: Tensor | None, mask: Tensor | None, block_size: int) -> Tensor:
    out = _allocate(x, mean, mask, block_size)
    kernels.block_mean_pool(with_dense_rows(x), contiguous(mean), contiguous(mask), out, block_size)
    return out


def _backward_reference(grad: Tensor, mask: Tensor | None, length: int, block_size: int) -> Tensor:
    shares = (grad / _counts(grad, mask, length, block_size).clamp(min=1)).to(grad.dtype)
    spread = shares.transpose(1, 2)[:, torch.arange(length, device=grad.device) // block_size]
    return spread if mask is None else spread.where(mask[:, :, None, None], 0)


def _allocate_backward(grad: Tensor, mask: Tensor | None, length: int, block_size: int) -> Tensor:
    return grad.new_empty((grad.shape[0], length, grad.shape[1], grad.shape[3]))


def _launch_backward(grad: Tensor, mask: Tensor | None, length: int, block_size: int) -> Tensor:
    grad_x = _allocate_backward(grad, mask, length, block_size)
    kernels.block_mean_pool_backward(grad.contiguous(), contiguous(mask), grad_x, block_size)
    return grad_x


def _save(arguments: Sequence[Any], out: Tensor) -> tuple[Tensor, Tensor | None]:
    x, _, mask, _ = arguments
    return x.new_empty((0, x.shape[1])), mask  # only x's length is needed, not its memory


def _gradient(
    saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    (sized, mask), (block_size,), (grad,) = saved, settings, grads
    length = sized.shape[1]
    grad_x = _pool_backward(grad, mask, length, block_size) if needs[0] else None
    grad_mean = -grad.where(_counts(grad, mask, length, block_size) > 0, 0).float().sum(2) if needs[1] else None
    return [grad_x, grad_mean, None]


_pool = define_op(
    "block_mean_pool",
    "(Tensor x, Tensor? mean, Tensor? mask, int block_size) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes=FLOAT_TYPES | {torch.bool},
    gradient=_gradient,
    save=_save,
)
_pool_backward = define_op(
    "block_mean_pool_backward",
    "(Tensor grad, Tensor? mask, SymInt length, int block_size) -> Tensor",
    reference=_backward_reference,
    launch=_launch_backward,
    allocate=_allocate_backward,
    dtypes=FLOAT_TYPES | {torch.bool},
)

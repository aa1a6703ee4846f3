"""What the recurrent kernels ask of their tensors."""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES, PLAIN_TENSORS
from fastpatch.ops.core.layout import is_packed
from fastpatch.ops.core.library import device_problem
from fastpatch.ops.core.precision import widened


def are_floats(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain floats on one device, which is the CPU or a GPU that runs our kernels."""
    return all(
        t is None or (type(t) in PLAIN_TENSORS and t.dtype in FLOAT_TYPES and t.device == x.device and t.numel() > 0)
        for t in (x, *others)
    ) and (not device_problem(x.get_device()) if x.is_cuda else x.is_cpu)


def is_state(state: Tensor | None, shape: tuple[int, ...]) -> bool:
    """Whether a kernel can read or write this matrix for each head, four values at a time. None stands for zeros."""
    return shape[-1] % 4 == 0 and (
        state is None or ((state.shape, state.dtype) == (shape, torch.float32) and is_packed(state))
    )


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, groups, size] as [batch, tokens, heads, size], widened."""
    return widened(x).repeat_interleave(heads // x.shape[2], 2)


def unit_keys(x: Tensor, heads: int) -> Tensor:
    """The delta rule's queries or keys for each head, widened and scaled to unit length."""
    x = for_each_head(x, heads)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

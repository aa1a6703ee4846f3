"""silu(group_norm(x + addend)) of a [batch, channels, ...] tensor, as in the blocks of a UNet. It has no gradient.

The SiLU and the `addend`, which has one value for each batch entry and channel, are optional. The result is contiguous.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES, define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import contiguous, packed
from fastpatch.ops.core.library import kernels
from fastpatch.ops.pointwise.transpose import channels_first

_CHUNK = 8192  # the kernel's kGroupNormChunk
_LARGEST_GROUP = 2**30


def _limit(x: Tensor, *others: Any) -> str | None:
    fits = x.shape[2:].numel() % 8 == 0 and x.shape[1:].numel() <= _LARGEST_GROUP * others[3]
    return None if fits else f"a shape of {tuple(x.shape)}"


def _reference(x: Tensor, addend: Tensor | None, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
    groups, eps, applies_silu = settings
    y = F.group_norm(x if addend is None else x + addend, groups, weight, bias, eps).contiguous()
    return F.silu(y) if applies_silu else y


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return new_empty(x, x.shape)


def _launch(x: Tensor, addend: Tensor | None, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
    if x.dtype in HALF_TYPES and x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous():
        x = channels_first(x)
    out, groups = _allocate(x), settings[0]
    moments = new_empty(x, (len(x), groups, -(-x.shape[1:].numel() // (groups * _CHUNK)), 2), torch.float32)
    launch(kernels.group_norm, packed(x), *map(contiguous, (addend, weight, bias)), out, moments, *settings)
    return out


group_norm = define_op(
    "group_norm",
    "(Tensor x, Tensor? addend, Tensor? weight, Tensor? bias, int groups, float eps, bool applies_silu) -> Tensor",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=_limit,
    falls_back_by_design=lambda *_: True,
    is_listed=True,
)

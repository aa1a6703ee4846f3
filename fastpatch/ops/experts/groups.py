"""Sorts slots by their expert. A sorted matrix has a row for each slot, in that order.

`order` has the shape of the index, [tokens, slots of a token]. Flattened, it gives the slot of each sorted row.
`starts` is [experts + 2]: the first sorted row of each expert, then that of the slots whose expert is out of range,
and then the number of slots. Both are int32.
"""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.library import kernels

MOST_SLOTS = 2**30


def _reference(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    groups, order = index.where((index >= 0) & (index < experts), experts).flatten().sort(stable=True)
    starts = torch.searchsorted(groups, torch.arange(experts + 2, device=index.device), out_int32=True)
    return order.view(index.shape).int(), starts


def _allocate(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return new_empty(index, index.shape, torch.int32), new_empty(index, [experts + 2], torch.int32)


def _launch(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    groups = _allocate(index, experts)
    launch(kernels.sort_slots, index.contiguous(), *groups)
    return groups


sort_slots = define_op(
    "sort_slots",
    "(Tensor index, int experts) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    dtypes={torch.int64},
    limit=lambda index, _: "so many slots" if index.numel() > MOST_SLOTS else None,
    is_listed=True,
)

"""Joins the keys and values that a growing cache holds with those of new tokens, in one launch.

All are [batch, heads, tokens, size], and an empty cache holds None. The results are new, contiguous tensors, so even a
prompt's are copied: they come as views of its projections, and a user may `view` what a cache holds.
"""

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import define_op
from fastpatch.ops.core.launch_list import launch, new_empty
from fastpatch.ops.core.layout import aligned
from fastpatch.ops.core.library import kernels

_MOST_ELEMENTS = 2**31 - 1


def _joined(new: Tensor, held: Tensor | None) -> Tensor:
    return new.clone(memory_format=torch.contiguous_format) if held is None else torch.cat([held, new], -2)


def _reference(
    keys: Tensor, values: Tensor, held_keys: Tensor | None, held_values: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _joined(keys, held_keys), _joined(values, held_values)


def _allocate(keys: Tensor, values: Tensor, held_keys: Tensor | None, _: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, _size = keys.shape
    rows = batch, heads, tokens if held_keys is None else tokens + held_keys.shape[2]
    return new_empty(keys, (*rows, keys.shape[3])), new_empty(values, (*rows, values.shape[3]))


def _launch(*operands: Tensor) -> tuple[Tensor, Tensor]:
    joined = _allocate(*operands)
    launch(kernels.append_keys, *[None if x is None else aligned(x) for x in operands], *joined)
    return joined


def _fits(new: Tensor, held: Tensor | None, rows: torch.Size, held_tokens: int) -> bool:
    """`rows` has the batch size, the heads and the new tokens."""
    size = new.shape[-1]
    return (
        new.shape[:-1] == rows
        and 0 < rows[0] * rows[1] * (rows[2] + held_tokens) * size <= _MOST_ELEMENTS
        and size * new.element_size() % 16 == 0
        and (held is None or (held.shape, held.dtype) == ((*rows[:2], held_tokens, size), new.dtype))
    )


def _limit(keys: Tensor, values: Tensor, held_keys: Tensor | None, held_values: Tensor | None) -> str | None:
    present = [x for x in (keys, values, held_keys, held_values) if x is not None]
    if len(present) != 3 and all(x.dim() == 4 and x.device == keys.device for x in present):
        layout = keys.shape[:3], 0 if held_keys is None else held_keys.shape[2]
        if _fits(keys, held_keys, *layout) and _fits(values, held_values, *layout):
            return None
    return "these layouts"


append_keys = define_op(
    "append_keys",
    "(Tensor keys, Tensor values, Tensor? held_keys, Tensor? held_values) -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=_allocate,
    limit=_limit,
    falls_back_by_design=lambda *_: True,  # to the very copies that the cache would make
    is_listed=True,
)

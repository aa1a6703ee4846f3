"""Attention whose mask has been packed into bits beforehand, so that all layers of a forward can share that work.

A mask is [batch, queries, keys], true for the keys that a query sees. attention.h gives the layout of its bits.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.attention import flash
from fastpatch.ops.attention.reference import reference
from fastpatch.ops.core.dispatch import Gradients, define_op
from fastpatch.ops.core.layout import with_dense_rows
from fastpatch.ops.core.library import kernels

_GROUP, _CHUNK, _RANGE_STEP = 64, 128, 8  # rows that share a range of keys, keys in four words, and a range's rounding

_shared: ContextVar[dict[int, tuple[Tensor, int, Tensor]] | None] = ContextVar("fastpatch_packed_masks", default=None)


def _pack_reference(mask: Tensor) -> Tensor:
    """The spare words at the end of the ranges are zeros here, and unwritten by the kernel."""
    (batch, rows, keys), places = mask.shape, torch.arange(mask.shape[2], device=mask.device)
    seen = F.pad(mask, (0, 0, 0, -rows % _GROUP)).unflatten(1, (-1, _GROUP)).any(2)
    starts = places // _RANGE_STEP * _RANGE_STEP
    firsts, ends = starts.where(seen, keys).amin(2), (starts + _RANGE_STEP).clamp(max=keys).where(seen, 0).amax(2)
    ranges = torch.stack([firsts, ends], 2).flatten(1)
    bits = F.pad(mask, (0, -keys % _CHUNK)).reshape(batch, -1, 16, 4, 2).transpose(2, 3).flatten(3)
    words = (bits.long() << torch.arange(32, device=mask.device)).sum(3).flatten(1)
    return torch.cat([F.pad(ranges, (0, -ranges.shape[1] % 4)), words], 1).int()


def _allocate_packed(mask: Tensor) -> Tensor:
    return flash.allocate_packed_mask(mask, *mask.shape[1:])


def _launch_packing(mask: Tensor) -> Tensor:
    kernels.pack_mask(with_dense_rows(mask), packed := _allocate_packed(mask))
    return packed


pack_mask = define_op(
    "pack_mask",
    "(Tensor mask) -> Tensor",
    reference=_pack_reference,
    launch=_launch_packing,
    allocate=_allocate_packed,
    dtypes={torch.bool},
)


def _reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, _: Tensor, seed: Any, scale: float, levels: int) -> Any:
    return reference(q, k, v, mask, None, seed, scale, False, levels, False)


def _launch(q: Tensor, k: Tensor, v: Tensor, _: Tensor, packed: Tensor, seed: Any, scale: float, levels: int) -> Any:
    return flash.launch_attention(q, k, v, None, None, seed, scale, False, levels, packed=packed)


def _gradient(saved: Sequence[Any], settings: Sequence[Any], grads: Sequence[Tensor], _: Sequence[bool]) -> Gradients:
    (q, k, v, mask, packed, seed, *outputs), (scale, levels) = saved, settings
    rest = grads[0], None, packed, scale, False, levels, False
    return *flash.attention_backward(q, k, v, mask, None, seed, *outputs, *rest), None, None, None


# The second result is only for the gradient.
packed_attention = define_op(
    "packed_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor packed, Tensor? seed, float scale, int dropped_levels)"
    " -> (Tensor, Tensor)",
    reference=_reference,
    launch=_launch,
    allocate=flash.allocate,
    dtypes=flash.OPERAND_TYPES,
    gradient=_gradient,
    save=lambda arguments, outputs: (*arguments[:6], *outputs),
    limit=lambda q, k, v, mask, _, *rest: flash.forward_limit(q, k, v, mask, None, *rest),
    falls_back_by_design=flash.falls_back_by_design,
    is_listed=True,
)


@contextlib.contextmanager
def sharing_packed_masks() -> Iterator[None]:
    """For one forward of a model."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def packed_once(mask: Tensor) -> Tensor:
    """Takes [batch, 1, queries, keys]. Inference mode counts no changes in place, so its masks are not shared."""
    if (shared := _shared.get()) is None or mask.is_inference():
        return pack_mask(mask[:, 0])
    if (known := shared.get(id(mask))) is None or known[1] != mask._version:
        known = shared[id(mask)] = mask, mask._version, pack_mask(mask[:, 0])
    return known[2]


def packed_rows(packed: Tensor, queries: int, keys: int) -> Tensor:
    """The bits without the ranges, as [batch, queries, words]."""
    return packed[:, -queries * 4 * ((keys + _CHUNK - 1) // _CHUNK) :].unflatten(1, (queries, -1))

"""Lets texts of many lengths share a graph, where padding is shown to change none of a model's outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.capture import reference, trial
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.trust import exact_rows
from fastpatch.passes.call import Call
from fastpatch.passes.checks import are_same
from fastpatch.passes.tree import Flat, unflatten

_MASK, _TOKENS = "attention_mask", "input_ids"
_PER_TOKEN = frozenset({_MASK, _TOKENS, "inputs_embeds", "token_type_ids", "position_ids"})
_SMALLEST_STEP = 32
_TABLE_OFFSET = 4  # some tables of positions start at 2
_MATTERS = "padding changes its outputs"

# For each leaf of a result: a tensor's axes that run along the text, or for a constant whether it is the text's length.
Crops = list[tuple[int, ...] | bool]


@dataclass(frozen=True)
class Bucket:
    """The lengths from `shortest` to `size`, all padded to `size`."""

    shortest: int
    size: int
    is_left: bool

    def window(self, x: Tensor, length: int, axes: Sequence[int] = (1,)) -> Tensor:
        """The part of a padded tensor that is the text's."""
        for axis in axes:
            x = x.narrow(axis, x.shape[axis] - length if self.is_left else 0, length)
        return x

    def key(self, call: Call) -> Hashable:
        """Equal for the calls that can share a graph."""
        return self, _with_inputs(call, {name: call.leaves[at][:, :0] for name, at in call.names.items()}).key

    def padded(self, call: Call) -> Call:
        """With zeros: they hide a token in the mask, and are in every table."""
        inputs = {}
        for name, at in call.names.items():
            x = call.leaves[at]
            inputs[name] = x.new_zeros(len(x), self.size, *x.shape[2:])
            self.window(inputs[name], x.shape[1]).copy_(x)
        return _with_inputs(call, inputs)

    def cropped(self, result: Flat, crops: Crops, length: int) -> Flat:
        pairs = zip(result.leaves, crops, strict=True)
        leaves = [self.window(x, length, how) if isinstance(how, tuple) else length if how else x for x, how in pairs]
        return Flat(result.structure, leaves)


def _with_inputs(call: Call, inputs: dict[str, Tensor]) -> Call:
    by_place = {call.names[name]: x for name, x in inputs.items()}
    return call.with_leaves([by_place.get(at, x) for at, x in enumerate(call.leaves)])


def length_of(call: Call) -> int:
    return call.leaves[call.names[_MASK]].shape[1]


def bucket_for(call: Call, position_limits: Sequence[int]) -> Bucket | None:
    """None unless the call's tensors are a text and its mask. A bucket is at most a quarter padding, or 32 tokens."""
    if _MASK not in call.names or not _PER_TOKEN.issuperset(call.names):
        return None
    inputs = [call.leaves[at] for at in call.names.values()]
    others = [x for at, x in enumerate(call.leaves) if isinstance(x, Tensor) and at not in call.names.values()]
    mask = call.leaves[call.names[_MASK]]
    if mask.dim() != 2 or any(x.shape[1:2] != mask.shape[1:] for x in inputs) or any(x.dim() for x in others):
        return None
    length = mask.shape[1]
    step = max(2 ** (length - 1).bit_length() // 8, _SMALLEST_STEP)
    size = -(-length // step) * step
    shortest = max(size - step + 1, 2)
    if length < shortest or any(limit < size + _TABLE_OFFSET for limit in position_limits):
        return None
    kept = unflatten(call.structure, call.leaves)[1].get("logits_to_keep")
    return Bucket(shortest, size, is_left=type(kept) is int and kept > 0)  # the last tokens must stay last


def every_row_has_a_token(call: Call) -> bool:
    """What a row that is all padding gets may depend on its length."""
    return bool(call.leaves[call.names[_MASK]].any(1).all())


def prove_harmless(bucket: Bucket, call: Call) -> Crops:
    """Raises unless the call, and its shortest cut, give the same results with and without padding.

    The cut shows anything that switches with the length. It is also padded with a token of the text's own.
    """

    def exact(variant: Call) -> Flat:
        return reference(variant.run, call.device, exact_rows)

    cut = {name: bucket.window(call.leaves[at], bucket.shortest) for name, at in call.names.items()}
    short = _with_inputs(call, cut | {_MASK: torch.ones_like(cut[_MASK])}).copy()
    # First, with its lookups checked: a longer text may run past a table.
    poisoned = trial(_poisoned(bucket, short).run, call.device, exact_rows)
    expected = exact(short)
    crops = _crops(bucket, poisoned, expected)
    for variant, padded, unpadded in (
        (short, poisoned, expected),
        (short, exact(bucket.padded(short)), expected),
        (call, exact(bucket.padded(call)), exact(call)),
    ):
        if any(x.isnan().any() for x in unpadded.leaves if isinstance(x, Tensor)):
            raise NotNow("its outputs held NaN")
        if padded.structure != unpadded.structure or not are_same(
            bucket.cropped(padded, crops, length_of(variant)), unpadded
        ):
            raise NotReplayable(_MATTERS)
    return crops


def _poisoned(bucket: Bucket, call: Call) -> Call:
    padded = bucket.padded(call)
    for name in (_TOKENS, "inputs_embeds"):
        if name in call.names:
            x, text = padded.leaves[call.names[name]], call.leaves[call.names[name]]
            bucket.window(x.copy_(text.amax(1, keepdim=True)), text.shape[1]).copy_(text)
    return padded


def _crops(bucket: Bucket, padded: Flat, short: Flat) -> Crops:
    def crop(long: Any, x: Any) -> tuple[int, ...] | bool:
        if not (isinstance(long, Tensor) and isinstance(x, Tensor)):
            return type(long) is type(x) is int and (long, x) == (bucket.size, bucket.shortest)
        sizes = enumerate(zip(long.shape, x.shape, strict=False))
        return tuple(axis for axis, pair in sizes if pair == (bucket.size, bucket.shortest))

    if padded.structure != short.structure:
        raise NotReplayable(_MATTERS)
    return list(map(crop, padded.leaves, short.leaves))

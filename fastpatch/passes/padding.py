"""Lets texts of many lengths share a graph, where padding is shown to change none of a model's outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches, generation
from fastpatch.compat.generation import TABLE_OFFSET
from fastpatch.graphs.capture import reference, trial
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.trust import exact_rows
from fastpatch.passes.call import Call
from fastpatch.passes.checks import are_same
from fastpatch.passes.tree import Flat

_MASK, _TOKENS, _POSITIONS = "attention_mask", "input_ids", "position_ids"
_PER_TOKEN = frozenset({_MASK, _TOKENS, _POSITIONS, "inputs_embeds", "token_type_ids"})
_SMALLEST_STEP = 32
_MATTERS = "padding changes its outputs"

# For each leaf of a result: a tensor's axes that run along the text, or for a constant whether it is the text's length.
Crops = list[tuple[int, ...] | bool]


@dataclass(frozen=True)
class TextSettings:
    """What padding must know of a model."""

    longest: float  # past this, it may fail or rescale its positions
    pad_token: int | None
    takes_mask: bool

    @classmethod
    def of(cls, model: Any) -> "TextSettings":
        try:
            limits, config = generation.position_limits(model), model.config.get_text_config()
        except ValueError:  # it has several texts
            return cls(0, None, False)
        pad_token, size = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None) or 0
        pad_token = pad_token if pad_token in range(size) else None
        return cls(min(limits, default=torch.inf) - TABLE_OFFSET, pad_token, generation.takes(model.__class__, _MASK))


@dataclass(frozen=True)
class Bucket:
    """The lengths from `shortest` to `size`, all padded to `size`."""

    shortest: int
    size: int
    is_left: bool
    pad_token: int | None

    def window(self, x: Tensor, length: int, axes: Sequence[int] = (1,)) -> Tensor:
        """The part of a padded tensor that is the text's."""
        for axis in axes:
            x = x.narrow(axis, x.shape[axis] - length if self.is_left else 0, length)
        return x

    def key(self, call: Call) -> Hashable:
        """Equal for the calls that can share a graph."""
        return self, call.with_inputs({name: x[:, :0] for name, x in call.inputs.items()}).key

    def padded(self, call: Call) -> Call:
        """With zeros: they hide a token in the mask, and are in every table."""
        call = with_mask(call)
        inputs = {name: x.new_zeros(len(x), self.size, *x.shape[2:]) for name, x in call.inputs.items()}
        for name, x in call.inputs.items():
            self.window(inputs[name], x.shape[1]).copy_(x)
        return call.with_inputs(inputs)

    def cropped(self, result: Flat, crops: Crops, length: int) -> Flat:
        pairs = zip(result.leaves, crops, strict=True)
        leaves = [self.window(x, length, how) if isinstance(how, tuple) else length if how else x for x, how in pairs]
        return Flat(result.structure, leaves)


def length_of(call: Call) -> int:
    return next(iter(call.inputs.values())).shape[1]


def with_mask(call: Call) -> Call:
    return call if _MASK in call.names else call.with_keyword(_MASK, torch.ones_like(call.inputs[_TOKENS]))


def bucket_for(call: Call, keywords: dict[str, Any], settings: TextSettings) -> Bucket | None:
    """None unless the call's tensors are a text and its mask. A bucket is at most a quarter padding, or 32 tokens.

    A prompt may come without a mask, as generate drops one that hides nothing.
    """
    inputs = call.inputs
    can_add_mask = settings.takes_mask and _MASK not in call.positional_names
    is_prompt = can_add_mask and {_TOKENS, _POSITIONS} <= inputs.keys() and caches.keyword_in(keywords)
    if not (_MASK in inputs or is_prompt) or not _PER_TOKEN.issuperset(inputs):
        return None
    text = inputs[_MASK if _MASK in inputs else _TOKENS]
    others = [x for at, x in enumerate(call.leaves) if isinstance(x, Tensor) and at not in call.names.values()]
    if text.dim() != 2 or any(x.shape[1:2] != text.shape[1:] for x in inputs.values()) or any(x.dim() for x in others):
        return None
    length = text.shape[1]
    step = max(2 ** (length - 1).bit_length() // 8, _SMALLEST_STEP)
    size = -(-length // step) * step
    shortest = max(size - step + 1, 2)
    if length < shortest or size > settings.longest:
        return None
    kept = keywords.get("logits_to_keep")
    return Bucket(shortest, size, type(kept) is int and kept > 0, settings.pad_token)  # the last tokens must stay last


def can_pad(call: Call) -> bool:
    """A row that is all padding may depend on its length. Without a mask, a step in the positions starts a new text."""
    inputs = call.inputs
    return bool(inputs[_MASK].any(1).all() if _MASK in inputs else (inputs[_POSITIONS].diff() == 1).all())


def prove_harmless(bucket: Bucket, call: Call) -> Crops:
    """Raises unless the call, and its shortest cut, give the same results with and without padding.

    The cut shows anything that switches with the length. It is also padded with a token of the text's own.
    """

    def exact(variant: Call) -> Flat:
        return reference(variant.run, call.device, exact_rows)

    short = _shortest_cut(bucket, call)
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
        is_alike = padded.structure == unpadded.structure
        if not (is_alike and are_same(bucket.cropped(padded, crops, length_of(variant)), unpadded)):
            raise NotReplayable(_MATTERS)
    return crops


def _shortest_cut(bucket: Bucket, call: Call) -> Call:
    cut = call.with_inputs({name: bucket.window(x, bucket.shortest) for name, x in call.inputs.items()}).copy()
    if _MASK in cut.names:
        cut.inputs[_MASK].fill_(1)
    elif bucket.pad_token is not None:  # given no mask, some models hide this token
        cut.inputs[_TOKENS][:, 0] = bucket.pad_token
    return cut


def _poisoned(bucket: Bucket, call: Call) -> Call:
    padded = bucket.padded(call)
    for name in call.names.keys() & {_TOKENS, "inputs_embeds"}:
        text = call.inputs[name]
        bucket.window(padded.inputs[name].copy_(text.amax(1, keepdim=True)), text.shape[1]).copy_(text)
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

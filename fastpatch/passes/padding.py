"""Lets texts of many lengths share a graph, where padding is shown to change none of a model's outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import generation
from fastpatch.compat.generation import TABLE_OFFSET
from fastpatch.compat.modeling import is_model
from fastpatch.compat.twins import twin_of
from fastpatch.graphs.capture import reference, trial
from fastpatch.graphs.exact import exact_rows
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.guards.model import ModelGuards
from fastpatch.guards.walk import Walk
from fastpatch.ops.core.dispatch import FLOAT_TYPES, PLAIN_TENSORS
from fastpatch.passes.call import Call
from fastpatch.passes.checks import are_same
from fastpatch.passes.tree import Flat

_MASK, _TOKENS = "attention_mask", "input_ids"
_PER_TOKEN = frozenset({_MASK, _TOKENS, "position_ids", "inputs_embeds", "token_type_ids"})
_SMALLEST_STEP = 32
_LARGEST_GATE, _LEAST_FAN_IN, _NEXT_TO_ZERO = 2**16, 100, 1e-3  # in values; the last is their root mean square
_MATTERS = "padding changes its outputs"

# For each leaf of a result: a tensor's axes that run along the text, or for a constant whether it is the text's length.
Crops = list[tuple[int, ...] | bool]


def longest_text(model: Any) -> float:
    """The length past which a model may fail or rescale its positions. It is 0 if nothing may be padded."""
    try:
        return min(generation.position_limits(model), default=torch.inf) - TABLE_OFFSET if is_model(model) else 0
    except ValueError:  # it has several texts
        return 0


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
        return self, call.with_inputs({name: x[:, :0] for name, x in call.inputs.items()}).key

    def padded(self, call: Call) -> Call:
        """With zeros: they hide a token in the mask, and are in every table."""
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


def bucket_for(call: Call, keywords: dict[str, Any], longest: float) -> Bucket | None:
    """None unless the call's tensors are a text and its mask. A bucket is at most a quarter padding, or 32 tokens."""
    inputs = call.inputs
    if _MASK not in inputs or not _PER_TOKEN.issuperset(inputs):
        return None
    text = inputs[_MASK]
    others = [x for at, x in enumerate(call.leaves) if isinstance(x, Tensor) and at not in call.names.values()]
    if text.dim() != 2 or any(x.shape[1:2] != text.shape[1:] for x in inputs.values()) or any(x.dim() for x in others):
        return None
    length = text.shape[1]
    step = max(2 ** (length - 1).bit_length() // 8, _SMALLEST_STEP)
    size = -(-length // step) * step
    shortest = max(size - step + 1, 2)
    if length < shortest or size > longest:
        return None
    kept = keywords.get("logits_to_keep")
    return Bucket(shortest, size, type(kept) is int and kept > 0)  # the last tokens must stay last


def hazards_of(call: Call) -> frozenset[str] | None:
    """What may make padding matter to this call though it did not to a plainer one. None if it must not be padded.

    A row that is all padding may depend on its length. So may a hidden first token, which a classifier still reads,
    and positions of the caller's own, by which some models cut a text into blocks.
    """
    shown, positions = call.inputs[_MASK].cpu().bool(), call.inputs.get("position_ids")
    if not shown.any(1).all():
        return None
    hazards = set() if shown[:, 0].all() else {"hidden first token"}
    if positions is not None and (
        positions.dim() != 2 or (positions.cpu() != torch.arange(shown.shape[1], device="cpu")).any()
    ):
        hazards.add("own positions")
    return frozenset(hazards)


def prove_harmless(bucket: Bucket, call: Call, model: nn.Module) -> Crops:
    """Raises unless the call, and its shortest cut, give the same results with and without padding.

    The cut shows anything that switches with the length. It is also padded with a token of the text's own. All this
    runs on a twin, as BigBird swaps its attention for good on a short text.
    """

    def exact(variant: Call) -> Flat:
        return reference(variant.run, call.device, exact_rows)

    twin = _with_generic_weights(twin_of(model))
    call, guards = call.on(twin), ModelGuards(Walk([twin], (), descends=True), call.device)
    if length_of(call) == bucket.size and hazards_of(shorter := _cut(bucket, call, bucket.size - 1)) is not None:
        call = shorter  # which leaves room for some padding
    short = _cut(bucket, call, bucket.shortest)
    short.inputs[_MASK].fill_(1)
    # First, with its lookups checked: a longer text may run past a table.
    poisoned = trial(_poisoned(bucket, short).run, call.device, exact_rows)
    expected = exact(short)
    crops = _crops(bucket, poisoned, expected)
    for variant, padded, unpadded in (
        (short, poisoned, expected),
        (short, exact(bucket.padded(short)), expected),
        (call, exact(bucket.padded(call)), exact(call)),
    ):
        if holds_nan(unpadded):
            raise NotNow("its outputs held NaN")
        is_alike = padded.structure == unpadded.structure
        if not (is_alike and are_same(bucket.cropped(padded, crops, length_of(variant)), unpadded)):
            raise NotReplayable(_MATTERS)
    if not guards.hold():
        raise NotReplayable("it changes itself on other inputs")
    return crops


def holds_nan(result: Flat) -> bool:
    """Padding that is hidden gets a weight of zero, which hides any value but NaN or an infinity."""
    floats = [x for x in result.leaves if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
    return bool(floats) and bool(torch.stack(torch._foreach_norm(floats)).isnan().any())


def _with_generic_weights(twin: Any) -> Any:
    """Adds noise to the weights that may be hiding a path for now, such as a head or a gate that starts at zero.

    Training may change them while the graph lasts, so the proof must not rest on their values.
    """
    noisy: dict[int, Tensor] = {}
    noise = torch.Generator().manual_seed(0)
    for module in twin.modules():
        for table in module._parameters, module._buffers:
            for name, x in table.items():
                if id(x) not in noisy and _may_hide_a_path(x, is_buffer=table is module._buffers):
                    scale = max(x.shape[1:].numel(), _LEAST_FAN_IN) ** -0.5
                    noisy[id(x)] = x + scale * torch.randn(x.shape, generator=noise, device="cpu").to(x)
                table[name] = noisy.get(id(x), x)
    return twin


def _may_hide_a_path(x: Any, *, is_buffer: bool) -> bool:
    if type(x) not in PLAIN_TENSORS or x.dtype not in FLOAT_TYPES or not x.numel():
        return False
    if is_buffer:  # most are tables and masks, whose values are the model's structure
        return not x.any()
    return x.numel() <= _LARGEST_GATE or bool(torch.linalg.vector_norm(x) < _NEXT_TO_ZERO * x.numel() ** 0.5)


def _cut(bucket: Bucket, call: Call, length: int) -> Call:
    return call.with_inputs({name: bucket.window(x, length) for name, x in call.inputs.items()}).copy()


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

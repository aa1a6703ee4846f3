"""The weights of experts: a plain tensor, or a linear layer's `Packed` with a leading axis of experts.

A plain one is [experts, outputs, inputs], or transposed [experts, inputs, outputs]. One element is the experts' own.
SWIZZLED is E2M1 in the order that the hub's Triton kernels give gpt-oss on Hopper. The bytes of 16 outputs stay
together, as [4, inputs / 64, 8, 4] words: lane 4g + t of a warp finds in part g / 2 the four words of its 64 inputs,
each with its whole share of one mma's first operand.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import HALF_TYPES
from fastpatch.ops.linear import weights
from fastpatch.ops.linear.weights import E2M1, PLAIN, TRANSPOSED, Element, Packed, Weight

SWIZZLED = Element(-1, E2M1.code)
# In each half of a word, where the four elements keep their sign, their two bits of exponent and their mantissa.
_SWIZZLED_BITS = (15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 11, 10, 13)

# How an op's schema spells what `as_arguments` gives. Its tensors come last among the op's.
SCHEMA = f"{weights.TENSORS_SCHEMA.replace('Tensor scales', 'Tensor? scales')}, {weights.SETTINGS_SCHEMA}"


def as_arguments(weight: Weight, transposed: bool) -> tuple[Any, ...]:
    if isinstance(weight, Packed):
        return *weight.tensors, *weight.settings
    return weight, None, None, None, None, None, TRANSPOSED if transposed else PLAIN, (), 0, 0, 1.0, 0


def from_arguments(*arguments: Any) -> tuple[Weight, bool]:
    """The weight, and whether it is transposed."""
    if arguments[1] is None:
        return arguments[0], arguments[6] == TRANSPOSED
    return Packed.from_arguments(*arguments), False


def sizes_of(weight: Weight, transposed: bool) -> tuple[int, int]:
    """An expert's outputs and inputs."""
    _, first, second = weight.shape
    return (second, first) if transposed else (first, second)


def fields_of(weight: Weight, transposed: bool) -> tuple[Any, ...]:
    """The kernels' StoredExperts."""
    element = weight.element if isinstance(weight, Packed) else Element(TRANSPOSED if transposed else PLAIN)
    return *element, *weights.weight_fields(weight), len(weight), *sizes_of(weight, transposed)


def is_swizzled(weight: Weight) -> bool:
    return isinstance(weight, Packed) and weight.element == SWIZZLED


def _unswizzled(data: Tensor) -> Tensor:
    words = data.view(torch.int16).reshape(-1, 4, data.shape[-1] // 32, 2, 4, 4, 2)
    elements = [sum((words >> bit & 1) << 3 - at for at, bit in enumerate(bits)) for bits in _SWIZZLED_BITS]
    halves = torch.stack(elements, -1).byte()  # type: ignore[arg-type]
    pairs = (halves[..., 0, :] | halves[..., 1, :] << 4).unflatten(-1, (2, 2))
    # The axes are: band, g / 2, step, g % 2, t, word, half of its inputs, half of its outputs.
    return pairs.permute(0, 7, 1, 3, 2, 5, 6, 4).reshape(data.shape)


def matrices_of(weight: Weight, chosen: Any, transposed: bool) -> Tensor:
    """[..., outputs, inputs] for an index of experts. Packed ones come in fp32."""
    if isinstance(weight, Tensor):
        return weight[chosen].mT if transposed else weight[chosen]
    part = weight[chosen]
    return (replace(part, data=_unswizzled(part.data), element=E2M1) if is_swizzled(part) else part).dequantize()


def packed_problem(weight: Packed, dtype: torch.dtype) -> str | None:
    """Names what keeps the kernels from multiplying rows of this dtype with these experts, or returns None."""
    if dtype not in ((torch.bfloat16,) if is_swizzled(weight) else HALF_TYPES):
        return f"{dtype} rows"
    if problem := (replace(weight, element=E2M1) if is_swizzled(weight) else weight).problem():
        return problem
    down, across = (16, 64) if is_swizzled(weight) else (8, 8)
    if weight.data.dim() != 3 or weight.shape[1] % down or weight.shape[2] % across or weight.scales.numel() >= 2**31:
        return f"experts of shape {weight.shape}"
    for part, height in (weight.scales, weight.block[0]), (weight.zeros, 8):  # The kernels see one tall matrix.
        if part is not None and (part.shape[1] * height != weight.shape[1] or not part.is_contiguous()):
            return f"experts of {weight.shape[1]} outputs with scales of shape {tuple(weight.scales.shape)}"
    is_usual = weight.block == (1, 32) and weight.scales.dtype is torch.uint8
    return "swizzled values with other scales than MXFP4's" if is_swizzled(weight) and not is_usual else None

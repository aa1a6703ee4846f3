"""bitsandbytes' 4-bit layers: NF4 or FP4 in blocks of the flattened matrix, whose scales may be quantised too."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat.formats.base import Format, UnknownLayout
from fastpatch.ops.linear.weights import FLAT, HIGH_FIRST, NESTED_BLOCK_SIZE, Element, Nested, Packed


@functools.cache
def _element(quant_type: str) -> Element:
    from bitsandbytes.functional import get_4bit_type

    return Element(HIGH_FIRST, tuple(get_4bit_type(quant_type, device="cpu").tolist()))


def _is_repacked(state: Any) -> bool:
    """Whether a call on the CPU has changed the layout, for a kernel that only some CPUs have."""
    return vars(state).get("packing_format_for_cpu", False)


class FourBit(Format):
    home, class_names = "bitsandbytes.nn.modules", ("Linear4bit", "LinearNF4", "LinearFP4")
    has_own_kernel = True

    def weight_of(self, layer: Any) -> Packed:
        weight, outputs, inputs = layer._parameters.get("weight"), layer.out_features, layer.in_features
        if (state := getattr(weight, "quant_state", None)) is None:
            raise UnknownLayout("its weight is sharded, or not yet quantised")
        if _is_repacked(state) or state.quant_type not in ("nf4", "fp4"):
            raise UnknownLayout("its weight is neither NF4 nor FP4 as GPUs hold them")
        data, inner = weight.data, state.state2
        if state.shape != (outputs, inputs) or inputs % 2 or 2 * data.nbytes != outputs * inputs:
            raise UnknownLayout("its weight is sharded, or has rows that end within a byte")
        if not data.is_contiguous() or (state.nested and inner.blocksize != NESTED_BLOCK_SIZE):
            raise UnknownLayout("its weight or its nested scales are laid out in an unknown way")
        nested = Nested(inner.code, inner.absmax, state.offset) if state.nested else None
        data = (data if data.dtype is torch.uint8 else data.view(-1).view(torch.uint8)).view(outputs, -1)
        return Packed(data, _element(state.quant_type), state.absmax, (FLAT, state.blocksize), nested=nested)

    def dequantize(self, layer: Any) -> Tensor:
        import bitsandbytes

        weight, state = layer.weight, copy.copy(layer.weight.quant_state)
        if _is_repacked(state):  # which dequantize_4bit would misread
            identity = torch.eye(layer.in_features, dtype=torch.float32, device=weight.device)
            return bitsandbytes.matmul_4bit(identity, weight, quant_state=weight.quant_state).T.contiguous()
        state.dtype = torch.float32
        return bitsandbytes.functional.dequantize_4bit(weight.data, state)

    def compute_dtype(self, layer: Any) -> torch.dtype | None:
        return layer.compute_dtype

    def shared_parts(self, layer: Any) -> dict[int, Any]:
        """A copy must share both the weight and its scales, or neither, as a forward may repack them in place."""
        return {id(part): part for part in (layer.weight, layer.weight.quant_state)}

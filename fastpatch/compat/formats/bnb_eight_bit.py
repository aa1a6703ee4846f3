"""bitsandbytes' 8-bit layers, LLM.int8(): int8 values, and the largest magnitude of each output's weights.

Its outliers are columns of the input, which stock keeps out of its rounding to int8. We round no input, and so treat
every column as an outlier.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.compat.formats.base import Format, UnknownLayout
from fastpatch.ops.linear.weights import Packed


def _largest_magnitudes(layer: Any) -> Tensor | None:
    """Stock's first call moves them from the weight to the layer's state."""
    on_weight = getattr(layer._parameters.get("weight"), "SCB", None)
    return layer.state.SCB if on_weight is None else on_weight


class EightBit(Format):
    home, class_names = "bitsandbytes.nn.modules", ("Linear8bitLt",)
    has_own_kernel = True

    def weight_of(self, layer: Any) -> Packed:
        data, scales = layer.weight.data, _largest_magnitudes(layer)
        if layer.state.has_fp16_weights or data.dtype is not torch.int8 or scales is None:
            raise UnknownLayout("its weight is trained in fp16, or not yet quantised")
        if scales.shape != data.shape[:1]:
            raise UnknownLayout("its weight is sharded")
        return Packed.per_output(data, scales, 1 / 127)

    def dequantize(self, layer: Any) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant

        data = layer.weight.data
        return data.float() if data.is_floating_point() else int8_vectorwise_dequant(data, _largest_magnitudes(layer))

    def shared_parts(self, layer: Any) -> dict[int, Any]:
        """The copy needs a weight object of its own, as its first call takes the scales off that."""
        weight, state = layer.weight, layer.state
        twin = type(weight)(weight.data, False, weight.has_fp16_weights, weight.CB, weight.SCB)
        return {id(x): x for x in (state.CB, state.SCB) if x is not None} | {id(weight): twin}

"""A quantised linear layer as the operands of our op, which its patch and a layer's program both call."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastpatch.compat.formats import Format, UnknownLayout
from fastpatch.graphs import recording
from fastpatch.ops.core.dispatch import HALF_TYPES, PLAIN_TENSORS, is_plain_float
from fastpatch.ops.core.library import device_problem
from fastpatch.ops.linear.packed_linear import packed_linear
from fastpatch.ops.linear.weights import Packed
from fastpatch.patching.programs.call import ALIGNMENT


class PackedLayer(NamedTuple):
    format: Format
    weight: Packed
    bias: Tensor | None
    compute_dtype: torch.dtype | None

    @staticmethod
    def of(layer: Any, known: Format) -> "PackedLayer":
        """Raises UnknownLayout."""
        weight, bias = known.weight_of(layer), known.bias_of(layer)
        if weight.shape != (layer.out_features, layer.in_features):
            raise UnknownLayout(f"its values make a matrix of shape {weight.shape}")
        if bias is not None and type(bias) not in PLAIN_TENSORS:
            raise UnknownLayout(f"its bias is a {type(bias).__name__}")
        return PackedLayer(known, weight, bias, known.compute_dtype(layer))

    def tensors(self) -> Iterator[Tensor]:
        return (x for x in (*self.weight.tensors, self.bias) if x is not None)

    def on(self, tensors: Iterator[Tensor]) -> "PackedLayer":
        """The same, with others in the places of its `tensors`."""
        *stored, bias = (None if x is None else next(tensors) for x in (*self.weight.tensors, self.bias))
        return self._replace(weight=Packed.from_arguments(*stored, *self.weight.settings), bias=bias)

    def outline(self) -> Hashable:
        """Layers with equal outlines make the same launches, each on its own `tensors`."""
        layouts = [
            x is not None and (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.data_ptr() % ALIGNMENT)
            for x in (*self.weight.tensors, self.bias)
        ]
        return self.format, self.compute_dtype, self.weight.settings, *layouts

    def product_dtype(self, x: Any) -> torch.dtype | None:
        """None for a call that is left to the library. Sums are in fp32 anyway, so a half input stays as it is."""
        if not is_plain_float(x) or x.device != self.weight.data.device:
            return None
        dtype, kind = self.compute_dtype, x.device.type
        if dtype not in HALF_TYPES:
            dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype
        if not self.format.has_own_kernel:
            return dtype
        if dtype not in HALF_TYPES or kind not in recording.DEVICE_TYPES or is_compiling() or self.weight.problem():
            return None
        return None if x.is_cuda and device_problem(x.get_device()) else dtype

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`dtype` is the `product_dtype` of x."""
        result = packed_linear(x if x.dtype is dtype else x.to(dtype), self.weight, self.bias)
        wanted = self.format.result_dtype(x.dtype, dtype)
        return result if result.dtype is wanted else result.to(wanted)


def packed_layer_of(module: Any) -> PackedLayer | None:
    """None unless the module's forward is our patch of a quantised layer, which is in force."""
    operands = getattr(type(module), "_fastpatch_operands_alone", None)
    return operands and operands(module)

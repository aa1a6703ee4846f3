"""transformers' own FP8 layers: e4m3 values times a scale for each block, each output or the whole matrix.

Stock rounds the input to FP8 as well, in kernels that it may fetch from the hub. We round no input.
"""

from typing import Any

import torch
from torch import Tensor

from fastpatch.compat.formats.base import Format, UnknownLayout, in_blocks, stored
from fastpatch.ops.linear.weights import FLOAT8, Packed


class BlockFloat8(Format):
    home, class_names = "transformers.integrations.finegrained_fp8", ("FP8Linear",)

    def weight_of(self, layer: Any) -> Packed:
        data, scales = stored(layer, "weight", torch.float8_e4m3fn), stored(layer, "weight_scale_inv")
        return Packed(data, FLOAT8, in_blocks(layer, scales, block := self._block_of(layer)), block)

    def dequantize(self, layer: Any) -> Tensor:
        """transformers' function for this refuses a last block that is cut short, which its kernels take."""
        weight, scales, (height, width) = layer.weight.detach(), layer.weight_scale_inv.detach(), self._block_of(layer)
        if weight.element_size() > 1:  # Stock then ignores the scales.
            return weight.float()
        if weight.dtype is not torch.float8_e4m3fn:
            raise ValueError(f"model: expected FP8 values in its FP8Linear layers, got {weight.dtype}")
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
        rows, columns = (torch.arange(size, device=weight.device) for size in weight.shape)
        return weight.float() * in_blocks(layer, scales, (height, width))[rows // height][:, columns // width]

    def bias_of(self, layer: Any) -> Tensor | None:
        """Stock gives it no gradient."""
        return None if layer.bias is None else layer.bias.detach()

    def _block_of(self, layer: Any) -> tuple[int, int]:
        height, width = layer.block_size or (layer.out_features, layer.in_features)
        return height, width


class RowFloat8(Format):
    """A checkpoint of compressed-tensors' that was loaded with `use_optimized_inference`."""

    home, class_names = "transformers.integrations.compressed_tensors", ("CompressedTensorsFP8Linear",)

    def weight_of(self, layer: Any) -> Packed:
        data, scales = stored(layer, "weight", torch.float8_e4m3fn), stored(layer, "weight_scale")
        if scales.shape != (1, len(data)):
            raise UnknownLayout(f"it has scales of shape {tuple(scales.shape)} for {len(data)} outputs")
        return Packed.per_output(data, scales)

    def dequantize(self, layer: Any) -> Tensor:
        return layer.weight.detach().float() * layer.weight_scale.detach().float().T

"""F.linear for the few rows of a decode step. Weights are read early, so no kernel still in flight may write them."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fastpatch.ops.dispatch import HALF_TYPES, is_bare_launch
from fastpatch.ops.library import has_tensor_cores, kernels

MOST_LAYERS = 3
_MOST_ROWS = 4  # each block reads all of x, which with more rows rivals its share of the weight
Layer = tuple[Tensor, Tensor | None]  # weight and bias


def fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        is_bare_launch(x, weight, bias)
        and x.dtype in HALF_TYPES
        and all(
            t.dtype is x.dtype and t.device == x.device and t.is_contiguous()
            for t in (x, weight, bias)
            if t is not None
        )
        and weight.dim() == 2
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and 0 < math.prod(x.shape[:-1]) <= _MOST_ROWS
        and 0 < min(weight.shape) <= max(weight.shape) < 2**29
        and weight.shape[1] % 8 == x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
        and has_tensor_cores(x.get_device())
    )


def matvec(x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """Applies up to MOST_LAYERS layers to `x` in one launch. What the kernel does not take is cuBLAS's by design."""
    if not all(fits_kernel(x, *layer) for layer in layers):
        return [F.linear(x, *layer) for layer in layers]
    outputs = [x.new_empty(*x.shape[:-1], len(weight)) for weight, _ in layers]
    operands = [tensor for layer, out in zip(layers, outputs, strict=True) for tensor in (*layer, out)]
    kernels.matvec(x, *operands, *[None] * (3 * MOST_LAYERS - len(operands)))
    return outputs

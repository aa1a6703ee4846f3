import itertools

import torch

from fastpatch.ops.activation.activations import GELU, SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear.linear import NO_ACTIVATION, linear, stream_into
from launches import noise

# Ragged edges, split depths, and enough tiles for each warpgroup of the persistent kernel to take several.
SHAPES = [(17, 72, 40), (33, 200, 2056), (197, 520, 904), (700, 1032, 520), (4100, 1800, 136), (4000, 760, 2056)]
DTYPES = torch.bfloat16, torch.float32


@torch.no_grad()
def products():
    for (rows, columns, depth), dtype in itertools.product(SHAPES, DTYPES) if has_wgmma(0) else []:
        shapes = (rows, depth), (columns, depth), (columns,), (24, depth), (rows, columns)
        x, weight, bias, narrow, residual = (noise(*shape).to(dtype) for shape in shapes)
        linear(x, weight, narrow, weight, bias, None, None, None, NO_ACTIVATION)
        linear(x, weight, None, None, bias, None, None, residual, NO_ACTIVATION)
        linear(x, weight, None, None, bias, None, None, None, GELU)
        linear(x, weight, weight, None, None, bias, None, None, SILU)
        stream_into([torch.empty_like(residual)], x, weight, None, None, bias, None, None, residual, NO_ACTIVATION)


LAUNCHES = [products]

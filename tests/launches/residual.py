import torch

from fastpatch.ops.activation.activations import GELU
from fastpatch.ops.activation.hidden_units import hidden_units
from fastpatch.ops.axis.column_sums import column_sums
from fastpatch.ops.dropout.masks import levels_of, new_seed
from fastpatch.ops.norm.residual import ResidualCall, residual_add, residual_norm, residual_norm_and_cast
from launches import both_ways, noise


def sublayer_ends():
    for rows, width in ((5, 72), (700, 776), (3, 4096)):
        update, vector = noise(rows, width), noise(width, dtype=torch.float32)
        seed, levels = new_seed(update.device), levels_of(0.1)
        add = ResidualCall(noise(rows, width, dtype=torch.float32), update, vector, seed, None, None, update.dtype)
        add = add._replace(dropped_levels=levels)
        both_ways(residual_add(*add))
        both_ways(residual_norm(*add._replace(weight=vector, dtype=update.dtype, eps=1e-6)))
        centered = add._replace(weight=vector, bias=vector, dtype=torch.float32, eps=1e-6, center=True)
        both_ways(residual_norm_and_cast(*centered._replace(rounded_dtype=update.dtype)))
        both_ways(hidden_units(*noise(rows, 2 * width).chunk(2, -1), vector, seed, GELU, 1, levels))
        both_ways(column_sums(update, torch.float32))


LAUNCHES = [sublayer_ends]

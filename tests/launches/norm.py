import itertools

import torch

from fastpatch import ops
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm import variants as norm
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, ADD_BEFORE, OF_SUM
from launches import both_ways, noise
from support import norm_with_add


def norms():
    recipe = norm.Recipe(1e-6)
    for (rows, width), dtype in itertools.product(
        [(5, 72), (3, 1001), (7, 768), (3, 5120), (2, 12288), (2, 20000), (1400, 776)], [torch.bfloat16, torch.float32]
    ):
        x, other, weight = noise(rows, width), noise(rows, width), noise(width, dtype=dtype)
        both_ways(ops.rms_norm(x, weight))
        both_ways(ops.layer_norm(x, weight, weight))
        both_ways(norm_with_add(ADD_BEFORE, x, other, weight, recipe))
        both_ways(norm_with_add(ADD_BEFORE, x, other, weight, recipe._replace(center=True), weight))
        both_ways(norm_with_add(OF_SUM, x, other, weight, recipe._replace(center=True), weight))
        both_ways(norm_with_add(ADD_AFTER, x, other, weight, recipe))
        for fusion in (norm_kernel.GATE_BEFORE, norm_kernel.GATE_AFTER):
            both_ways(norm.gated_normalize(x, other, weight, x.dtype, recipe, fusion, 0))


LAUNCHES = [norms]

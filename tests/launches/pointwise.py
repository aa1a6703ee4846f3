import itertools

import torch

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention import rope
from launches import both_ways, noise

NORM = 1e-6, 0.0, False  # its epsilon, its offset, and whether it rounds


def elementwise():
    for width in (33, 264):
        both_ways(gated_activation(*noise(7, 2 * width).chunk(2, -1), 0))
        both_ways(gated_activation(noise(7, width), None, 3))
    for (size, rotated), interleaved, span in itertools.product(
        [(128, 128), (72, 32), (22, 6)], [False, True], range(3)
    ):
        if rope.fits_kernel(size, rotated, span, 9, 2):
            weights = [noise(size * (heads if span == rope.ALL_HEADS else 1)) if span else None for heads in (7, 2)]
            q, k, tables = noise(2, 5, 7, size), noise(2, 5, 2, size), noise(2, 1, 5, rotated).detach()
            both_ways(rope.rope_op(q, k, *tables, *weights, q.dtype, interleaved, False, span, *NORM))
    operands, weights = [*noise(2, 1, 400, 2, 64), *noise(2, 1, 400, 64).detach()], list(noise(2, 128))
    rope.rope_op(*operands, *weights, torch.bfloat16, False, False, rope.ALL_HEADS, *NORM)  # long enough to prefetch


LAUNCHES = [elementwise]

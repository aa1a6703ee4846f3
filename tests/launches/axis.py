import itertools

import torch

from fastpatch import ops
from launches import both_ways, noise


def axes_and_pools():
    for shape, dim in itertools.product([(3, 1001, 5), (2, 70, 136), (1, 9, 20001)], range(3)):
        both_ways(ops.reduce(noise(*shape), "sum", dim))
        both_ways(ops.cumsum(noise(*shape), dim))
    for size, block, masked in itertools.product([20, 96], [8, 48, 128], [False, True]):
        mask = (torch.rand(2, 301) < 0.8).cuda() if masked else None
        both_ways(ops.block_mean_pool(noise(2, 301, 3, size), block, noise(2, 3, size), mask))


LAUNCHES = [axes_and_pools]

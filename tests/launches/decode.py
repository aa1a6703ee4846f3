import itertools

import torch

from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.decode import decode_attention
from launches import noise


@torch.no_grad()
def decode_steps():
    for size, keys in itertools.product([40, 128, 256], [77, 601]):
        k, v = noise(2, 3, 2, keys, size)
        cache_write(k, v, *noise(2, 3, 2, 1, size), torch.tensor(keys - 1).cuda())
        mask = (torch.arange(keys) >= torch.tensor([[0], [50], [keys]])).cuda()
        decode_attention(noise(3, 18, 1, size), k, v, mask, noise(1, 18, 1, keys), 0.1)


LAUNCHES = [decode_steps]

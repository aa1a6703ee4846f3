import itertools
import os

import torch

from fastpatch import SparseAttentionConfig, ops
from launches import noise


@torch.no_grad()
def sparse_attentions():
    config = SparseAttentionConfig(max_density=0.7, min_length=0)
    for portable, size, queries in itertools.product("01", [40, 128, 256], [1, 301]):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        mask = (torch.arange(901) >= torch.tensor([[0], [150], [901]])).cuda()
        heads = 9 if queries == 1 else 1
        ops.sparse_attention(noise(3, heads, queries, size), *noise(2, 3, 1, 901, size), config, mask=mask)
    os.environ["FASTPATCH_PORTABLE_ATTENTION"] = "0"
    ops.sparse_attention(*noise(3, 1, 80, 401, 64), config)  # more tiles than multiprocessors


LAUNCHES = [sparse_attentions]

import itertools
import os

import torch

from fastpatch import SparseAttentionConfig, ops
from fastpatch.ops.sparse.attention import KeptSummaries, select
from fastpatch.ops.sparse.block_selection import summarize
from launches import noise


@torch.no_grad()
def sparse_attentions():
    config = SparseAttentionConfig(max_density=0.7, min_length=0)
    for portable, size, queries in itertools.product("01", [40, 128, 256], [1, 301]):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        mask = (torch.arange(901) >= torch.tensor([[0], [150], [901]])).cuda()
        heads = 9 if queries == 1 else 1
        ops.sparse_attention(noise(3, heads, queries, size), *noise(2, 3, 1, 901, size), config, mask=mask)
        if queries > 1:
            ops.sparse_attention(*noise(3, 3, 1, 901, size), config, causal=False, mask=mask)
    os.environ["FASTPATCH_PORTABLE_ATTENTION"] = "0"
    ops.sparse_attention(*noise(3, 1, 80, 401, 64), config)  # more tiles than multiprocessors
    q, k, keeps_all = noise(3, 9, 1, 64), noise(3, 1, 901, 64), SparseAttentionConfig(threshold=0, min_length=0)
    kept = KeptSummaries(summarize(k, mask), torch.tensor([900]).cuda(), torch.zeros(3, 1, dtype=torch.long).cuda())
    for _ in range(2):  # the second goes unscored
        select(q, k, mask, 0.1, keeps_all, None, kept)


LAUNCHES = [sparse_attentions]

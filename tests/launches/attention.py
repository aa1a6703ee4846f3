import itertools
import os

import torch

from fastpatch.ops.attention.flash import attention, runs_wgmma
from fastpatch.ops.attention.packed_mask import pack_mask, packed_attention
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.attention.text_attention import text_attention
from fastpatch.ops.attention.texts import find_texts
from fastpatch.ops.dropout.masks import new_seed
from launches import both_ways, noise


def attention_gradients():
    for size, causal, (queries, keys) in itertools.product([40, 128], [False, True], [(201, 333), (130, 70)]):
        mask = (torch.arange(keys) >= torch.tensor([[0], [65], [keys]])).cuda()
        q, k, v = noise(3, 2, queries, size), noise(3, 1, keys, size), noise(3, 1, keys, size)
        both_ways(attention(q, k, v, 0.1, causal, mask, noise(2, 41), dropout=0.1))
        q, k, v = noise(3, 2, queries, size), noise(3, 1, keys, size), noise(3, 1, keys, size)
        for portable in "10":
            os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
            both_ways(attention(q, k, v, 0.1, causal, mask[:, None] & (noise(3, queries, keys) > 0)))
    if runs_wgmma(0):  # with more jobs than multiprocessors
        for size in 64, 136:
            q, k, v = noise(3, 24, queries, size), noise(3, 12, keys, size), noise(3, 12, keys, size)
            both_ways(attention(q, k, v, 0.1, True, mask, dropout=0.1))


@torch.no_grad()
def attentions():
    for portable, size, causal in itertools.product("01", [40, 72, 128, 136, 256], [False, True]):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        mask = (torch.arange(333) >= torch.tensor([[0], [150], [333]])).cuda()
        attention(
            noise(3, 2, 201, size), noise(3, 1, 333, size), noise(3, 1, 333, size), 0.1, causal, mask, noise(2, 41)
        )
        for queries in (65, 190):
            rows = mask[:, None] & (noise(3, queries, 333) > 0)
            attention(noise(3, 2, queries, size), noise(3, 1, 333, size), noise(3, 1, 333, size), 0.1, causal, rows)
        packed_attention(noise(3, 2, 190, size), *noise(2, 3, 1, 333, size), rows, pack_mask(rows), None, 0.1, 0)
    os.environ["FASTPATCH_PORTABLE_ATTENTION"] = "0"
    for size, causal in itertools.product([24, 64, 128], [False, True]):
        q, k, v = (noise(3, 2, tokens, size).float() for tokens in (201, 333, 333))
        attention(q, k, v, 0.1, causal, mask, noise(2, 41))
    # More tiles than multiprocessors, so that each block takes several: fixed ones, then by the counter.
    attention(*noise(3, 1, 420, 130, 64), 0.1, False, None, noise(420, 41))
    attention(*noise(3, 1, 700, 130, 128), 0.1, True, None, noise(700, 41))


def text_attentions():
    real = (torch.arange(333) >= torch.tensor([[0], [150], [333], [332]])).cuda()
    tokens, distances = PackedTokens(real), (torch.arange(333)[:, None] - torch.arange(333)).cuda()
    for seen, size in itertools.product([distances >= 0, distances.abs() < 40], [40, 128, 256]):
        texts = find_texts(seen & real[:, None], tokens)
        q, k, v = (tokens.pack(noise(4, 333, heads, size)).transpose(1, 2) for heads in (2, 1, 1))
        for portable in "10":
            os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
            text_attention(q, k, v, *texts, None, 0.1, 0)
        out, _ = text_attention(q, k, v, *texts, new_seed(q.device), 0.1, 3000)
        both_ways(tokens.unpack_heads(out.transpose(1, 2)))
        if size <= 128:
            text_attention(*(x.detach().float() for x in (q, k, v)), *texts, None, 0.1, 0)


LAUNCHES = [attention_gradients, attentions, text_attentions]

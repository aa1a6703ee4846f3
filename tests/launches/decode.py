import itertools
import os

import torch

from fastpatch.ops.attention import pages, rope
from fastpatch.ops.attention.append_keys import append_keys
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.latent import latent_attention
from fastpatch.ops.attention.new_token import NewToken, Rotation, Write
from launches import noise


@torch.no_grad()
def decode_steps():
    shapes = [(40, 45), (40, 1101), (120, 301), (256, 301)]
    for portable, dtype, (size, keys) in itertools.product("10", [torch.bfloat16, torch.float32], shapes):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        cache, last = noise(2, 3, 1, keys, size, dtype=dtype), torch.tensor(keys - 1).cuda()
        q, k, v = (noise(3, 1, heads, size, dtype=dtype) for heads in (9, 1, 1))
        write = Write(*cache, k.transpose(1, 2), v.transpose(1, 2), last)
        mask = (torch.arange(keys) >= torch.tensor([[0], [30], [keys]])).cuda()
        arguments = q.transpose(1, 2), *cache, mask, noise(1, 9, 1, keys, dtype=dtype), noise(9, dtype=dtype), 0.1, 9.0
        cache_write(*write)
        decode_attention(*arguments)
        decode_attention(arguments[0], *cache[:, :1], *arguments[3:])  # beams that share their keys
        inputs = q.clone(), k.clone(), *noise(2, 3, 1, 32, dtype=dtype), *noise(2, size, dtype=dtype)
        rotation = Rotation(inputs, (dtype, False, False, rope.EACH_HEAD, 1e-6, 0.0, True), (q, k))
        NewToken(rotation, write).attend(*arguments, is_settled=True)


@torch.no_grad()
def appended_keys():
    held = append_keys(noise(3, 7, 2, 40).transpose(1, 2), noise(3, 2, 7, 12, dtype=torch.float32), None, None)
    append_keys(*(x[:, :, 2:5] for x in held), *held)


@torch.no_grad()
def paged_steps():
    for portable, dtype, lengths in itertools.product(
        "10", [torch.bfloat16, torch.float32], [[0, 64, 131], [65] * 140]
    ):
        os.environ["FASTPATCH_PORTABLE_ATTENTION"] = portable
        layout, rows = pages.PageLayout(((1, 40),), dtype), len(lengths)
        memory = [[torch.empty(layout.nbytes, dtype=torch.uint8).cuda() for _ in range(-(-x // 64))] for x in lengths]
        entries = [[x, *(page.data_ptr() for page in own), 0, 0, 0][:4] for x, own in zip(lengths, memory, strict=True)]
        table = torch.tensor(entries).cuda()
        for is_to_pages in True, False:
            pages.copy_pages(table, *noise(2, rows, 1, 131, 40, dtype=dtype), layout.starts(0), is_to_pages=is_to_pages)
        (cache,) = pages.stand_ins(layout, table, 8192)
        q, k, v = (noise(rows, heads, 1, 40, dtype=dtype) for heads in (9, 1, 1))
        scores = noise(rows, 8192) > 0, noise(1, 9, 1, 8192, dtype=dtype), None
        NewToken(write=Write(*cache, k, v, table[0, 0])).attend(q, *cache, *scores, 0.1, 0.0, is_settled=True)


@torch.no_grad()
def latent_steps():
    for heads, keys, sizes in (3, 45, (32, 16)), (20, 301, (512, 64)):
        queries, cache = ([noise(2, 1, count, size) for size in sizes] for count in (heads, keys))
        latent_attention(*queries, *cache, (torch.arange(keys) >= torch.tensor([[30], [keys]])).cuda(), 0.1)


LAUNCHES = [decode_steps, paged_steps, latent_steps, appended_keys]

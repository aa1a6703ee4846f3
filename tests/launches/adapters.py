import torch

from fastpatch.ops.dropout.masks import new_seed
from fastpatch.ops.linear import adapters
from fastpatch.ops.linear.casts import add, casts
from fastpatch.ops.linear.matmul import matmul
from launches import noise


@torch.no_grad()
def adapters_of_many_rows():
    for rows, rank, widths in (37, 20, (40, 8, 264)), (1100, 8, (72,)):
        x, results = noise(rows, 136), adapters.filled([noise(rows, width) for width in widths])
        downs = adapters.filled([noise(rank, 136, dtype=torch.float32) for _ in widths])
        ups = adapters.filled([noise(width, rank, dtype=torch.float32) for width in widths])
        settings = new_seed(x.device), 0, 1, 2, 3000, 0.5
        adapted = adapters.project_down(x, *downs, *ups, *settings)
        adapters.add_updates(*results, *adapted)
        adapters.backward(x, *adapted, x, *results, *settings, rank, torch.float32)


@torch.no_grad()
def conversions():
    casts(noise(5, 7, dtype=torch.float32), noise(3000, dtype=torch.float32), *[None] * 5, torch.bfloat16)
    add(noise(3, 701), noise(3, 701, dtype=torch.float32), torch.float32)
    matmul(noise(40, 64), noise(72, 64).T, noise(72), None, torch.bfloat16)


LAUNCHES = [adapters_of_many_rows, conversions]

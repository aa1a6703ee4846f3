import random

import pytest
import torch

from fastpatch import BlockMeanPool, ops
from support import FLOATS, LAYOUTS, assert_rounded, doubled, laid_out, with_gradients


def exact_pool(x, mean, mask, block_size):
    rows = []
    for row, tokens in enumerate(x):
        blocks = []
        for start in range(0, len(tokens), block_size):
            block = tokens[start : start + block_size]
            block = block if mask is None else block[mask[row, start : start + block_size].bool()]
            shift = 0 if mean is None else mean[row].reshape(x.shape[2:])
            blocks.append((block - shift).sum(0) / max(len(block), 1))
        rows.append(torch.stack(blocks, 1))
    return torch.stack(rows)


@pytest.mark.parametrize("seed", range(48))
def test_random_shapes_strides_and_dtypes(device, seed):
    draw = random.Random(seed)
    block_size = [1, 8, 16, 48, 64, 128, 300, 5000][seed % 8]
    batch, heads, size = draw.choice([1, 3]), draw.choice([1, 2, 5]), draw.choice([5, 32, 64, 96, 128, 264])
    length = draw.choice([1, 64, 129, 700]) if block_size > 8 else 67
    dtype = draw.choice(FLOATS)
    x = (torch.randn(batch, length, heads, size) + 0.5).to(device, dtype)
    x = draw.choice([x, x.transpose(1, 2).contiguous().transpose(1, 2), laid_out(x, draw.choice(LAYOUTS))])
    mean = torch.randn(batch, heads, size).to(device, dtype)
    mean = draw.choice([None, mean, mean[:, None]])
    mask = torch.rand(batch, length, device=device) < 0.7
    mask[0, : length // 2] = False
    mask = draw.choice([None, mask, mask.long()])
    incoming = torch.randn(batch, heads, -(-length // block_size), size).to(device, dtype)

    ours = with_gradients(lambda x, mean: BlockMeanPool(block_size)(x, mean, mask), [x, mean], incoming)
    exact = with_gradients(lambda x, mean: exact_pool(x, mean, mask, block_size), doubled([x, mean]), incoming)
    assert ours[0].dtype == dtype and ours[0].is_contiguous()
    for result, expected in zip(ours, exact, strict=True):
        assert_rounded(result, expected, roundings=3)


def test_padding_may_hold_nan_and_an_empty_block_gives_zeros(device):
    x = torch.randn(1, 32, 2, 16, device=device)
    mask = torch.arange(32, device=device)[None] >= 20
    mean = torch.randn(1, 2, 16, device=device)
    out = ops.block_mean_pool(x.where(mask[..., None, None], torch.nan), 16, mean, mask)
    assert not out[:, :, 0].any()
    torch.testing.assert_close(out[:, :, 1], x[:, 20:].mean(1) - mean)


@pytest.mark.parametrize("shape", [(0, 9, 2, 8), (2, 0, 2, 8)])
def test_empty_input(device, shape):
    assert BlockMeanPool(4)(torch.randn(shape, device=device)).shape == (shape[0], 2, -(-shape[1] // 4), 8)


@pytest.mark.gpu
def test_a_cache_view_is_not_copied():
    view = torch.randn(1, 8, 8192, 128, device="cuda", dtype=torch.bfloat16)[:, :, :8000].transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = BlockMeanPool(64)(view)
    assert torch.cuda.max_memory_allocated() - before < view.nbytes / 8
    assert_rounded(out, exact_pool(view.double(), None, None, 64))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(1, 2**21 + 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    assert_rounded(BlockMeanPool(16)(x)[:, :, -16:], exact_pool(x[:, -256:].double(), None, None, 16))

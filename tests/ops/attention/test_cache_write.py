import pytest
import torch

from fastpatch.ops.attention.cache_write import cache_write
from support import FLOATS, laid_out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("sizes", "layout"), [((64, 64), "padded rows"), ((520, 8), "offset"), ((6, 8), "contiguous")])
def test_one_slot_changes(device, dtype, sizes, layout):
    caches = [torch.randn(2, 3, 9, size, device=device).to(dtype) for size in sizes]
    tokens = [laid_out(torch.randn(2, 3, 1, size, device=device).to(dtype), layout) for size in sizes]
    expected = [torch.cat([x[:, :, :7], token, x[:, :, 8:]], 2) for x, token in zip(caches, tokens, strict=True)]
    cache_write(*caches, *tokens, torch.tensor(7, device=device))
    assert all(map(torch.equal, caches, expected))

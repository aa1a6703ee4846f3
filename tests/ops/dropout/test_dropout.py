import pytest
import torch

from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.dropout.masks import factors, levels_of, new_seed
from support import FLOATS, LAYOUTS, assert_rounded, laid_out, with_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_directions_use_the_specified_mask(device, dtype, layout):
    x, incoming = torch.randn(2, 3, 37, 45, device=device).to(dtype)
    seed, levels = new_seed(x.device), levels_of(0.3)
    mask = factors(seed, 2, levels, x.shape).double()
    out, grad = with_gradients(lambda x: dropout(x, seed, 2, levels), [laid_out(x, layout)], incoming)
    assert_rounded(out, mask * x)
    assert_rounded(grad, mask * incoming)


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.5, 1.0])
def test_masks_keep_their_share_and_are_independent(device, rate):
    ones, seed = torch.ones(512, 512, device=device), new_seed(torch.device(device))
    draws = [(seed, 0), (seed, 1), (new_seed(seed.device), 0)]
    first, *others = (dropout(ones, *draw, levels_of(rate)) for draw in draws)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert first.mean().item() == pytest.approx(float(rate < 1), abs=0.01)
    for other in (*others, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(rate**2, abs=0.005)

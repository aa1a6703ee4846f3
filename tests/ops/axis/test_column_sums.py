import pytest
import torch

from fastpatch.ops.axis.column_sums import column_sums
from support import FLOATS, LAYOUTS, assert_rounded, laid_out, with_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(8,), (1, 72), (640, 768), (641, 776), (7, 3001, 8), (2, 2500, 2304), (33, 1001)])
def test_sums_are_exact_and_repeat(device, shape, dtype):
    shape = shape if device == "cuda" else (*[min(n, 9) for n in shape[:-1]], shape[-1])
    x = (torch.randn(shape, device=device) + 0.5).to(dtype)
    for result_dtype in (dtype, torch.float32):
        sums = column_sums(x, result_dtype)
        assert sums.dtype is result_dtype and torch.equal(sums, column_sums(x, result_dtype))
        assert_rounded(sums, x.double().view(-1, shape[-1]).sum(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_with_its_gradient(device, layout):
    x, incoming = laid_out(torch.randn(3, 5, 72, device=device), layout), torch.randn(72, device=device)
    sums, grad = with_gradients(lambda x: column_sums(x, x.dtype), [x], incoming)
    assert_rounded(sums, x.double().sum((0, 1)))
    assert torch.equal(grad, incoming.expand_as(x))


def test_no_rows_give_zeros(device):
    assert torch.equal(column_sums(torch.ones(3, 0, 8, device=device), torch.float32).cpu(), torch.zeros(8))

import pytest
import torch

from fastpatch.ops.pointwise.transpose import transpose
from support import HALVES, assert_rounded, laid_out


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(3, 8, 8), (2, 72, 200), (5, 1048, 9), (2, 7, 5)])
def test_transpose(device, dtype, shape):
    x, bias, residual = (torch.randn(n, device=device).to(dtype) for n in (shape, shape[2], (shape[0], *shape[:0:-1])))
    for operand in x, laid_out(x, "offset"):
        assert torch.equal(transpose(operand, None, None), x.mT)
    assert_rounded(transpose(x, bias, residual), (x.double() + bias).mT + residual)

import bitsandbytes
import pytest
import torch

from fastpatch.compat.formats.bnb_four_bit import FourBit
from fastpatch.ops.linear.casts import MOST_CASTS, add, casts
from fastpatch.ops.linear.unpack import as_matrix
from support import HALVES, laid_out


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("count", [1, MOST_CASTS])
def test_casts_are_torchs(device, dtype, count):
    shapes = [(3, 700), (5,), (64, 64), (1, 1), (2, 3, 8), (2049,), (7, 9)][:count]
    tensors = [laid_out(torch.randn(shape, device=device), "offset" if len(shape) == 2 else "") for shape in shapes]
    found = casts(*tensors, *[None] * (MOST_CASTS - count), dtype)
    torch.testing.assert_close(found, [x.to(dtype) for x in tensors], atol=0, rtol=0)


@pytest.mark.parametrize(("quant_type", "is_nested"), [("nf4", True), ("nf4", False), ("fp4", True)])
def test_a_four_bit_weight_unpacks_as_in_bitsandbytes(device, quant_type, is_nested):
    layer = bitsandbytes.nn.Linear4bit(448, 75, False, torch.bfloat16, is_nested, quant_type).to(device)
    expected = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    torch.testing.assert_close(as_matrix(FourBit().weight_of(layer), torch.float32), expected, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 701), (701,)])
def test_a_sum_is_torchs(device, other, shape):
    a, b = torch.randn(3, 701, device=device).bfloat16(), torch.randn(shape, device=device).to(other)
    assert torch.equal(add(a, b, other), a + b)

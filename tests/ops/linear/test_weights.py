"""The descriptions of weights mean what the libraries that store them mean."""

from dataclasses import replace

import pytest
import torch
from random_weights import random_weight

from fastpatch.ops.linear import weights
from fastpatch.ops.linear.weights import EightBit, FourBit, Nested
from support import laid_out


@pytest.mark.parametrize(
    ("kind", "block_size", "is_nested"), [("nf4", 64, True), ("fp4", 128, False), ("nf4", 32, True)]
)
def test_four_bits_dequantize_as_in_bitsandbytes(kind, block_size, is_nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"blocksize": block_size, "quant_type": kind, "compress_statistics": is_nested}
    data, state = functional.quantize_4bit(torch.randn(100, 192), **options)
    nested = Nested(state.state2.code, state.state2.absmax, state.offset) if is_nested else None
    weight = FourBit(data.view(100, 96), tuple(state.code.tolist()), block_size, state.absmax, nested)
    assert weights.is_readable(weight, torch.empty(1, 192).half())
    expected = functional.dequantize_4bit(data, state)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=1e-4, atol=1e-6)
    assert torch.equal(weight[3:][90:95].dequantize(), weight.dequantize()[93:98])


def test_what_the_kernel_cannot_read():
    x = torch.randn(1, 64).half()
    forms = "plain", "transposed", "int8", "nested 4-bit"
    plain, transposed, eight, four = readable = [random_weight(form, 6, 64, x.dtype, "cpu") for form in forms]
    assert all(weights.is_readable(weight, x) for weight in readable)
    others = [
        plain.float(),
        laid_out(plain, "padded rows"),
        laid_out(plain, "offset"),
        transposed[1:5],
        transposed[:5],
        EightBit(eight.data.view(torch.float8_e5m2), eight.scales),
        EightBit(eight.data, eight.scales[:1]),
        replace(four, block_size=48),
        replace(four, block_size=32),
        replace(four, nested=None),
        replace(four, nested=four.nested._replace(code=four.nested.code[:16])),
    ]
    assert [index for index, weight in enumerate(others) if weights.is_readable(weight, x)] == []
    assert not any(weights.is_readable(weight, x.float()) for weight in (eight, four))
    assert not any(weights.is_readable(weight, x[:, :32]) for weight in readable)

"""The descriptions of weights mean what the libraries that store them mean."""

from dataclasses import replace

import pytest
import torch
from random_weights import FORMATS, random_weight

from fastpatch.ops.linear import weights
from fastpatch.ops.linear.weights import FLAT, HIGH_FIRST, Element, Nested, Packed
from support import laid_out


@pytest.mark.parametrize(
    ("kind", "block_size", "is_nested"), [("nf4", 64, True), ("fp4", 128, False), ("nf4", 32, True)]
)
def test_four_bits_dequantize_as_in_bitsandbytes(kind, block_size, is_nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"blocksize": block_size, "quant_type": kind, "compress_statistics": is_nested}
    data, state = functional.quantize_4bit(torch.randn(100, 192), **options)
    nested = Nested(state.state2.code, state.state2.absmax, state.offset) if is_nested else None
    element = Element(HIGH_FIRST, tuple(state.code.tolist()))
    weight = Packed(data.view(100, 96), element, state.absmax, (FLAT, block_size), nested=nested)
    assert weights.is_readable(weight, torch.empty(1, 192).half())
    expected = functional.dequantize_4bit(data, state)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("form", FORMATS[2:])
def test_a_slice_keeps_its_scales(form):
    weight = random_weight(form, 40, 192, torch.float16, "cpu")
    assert weight[3:][10:25].problem() is None
    assert torch.equal(weight[3:][10:25].dequantize(), weight.dequantize()[13:28])


def test_what_the_kernel_cannot_read():
    x = torch.randn(1, 64).half()
    forms = "plain", "transposed", "int8", "nested 4-bit", "int4 with zeros by 64"
    plain, transposed, eight, four, zeroed = readable = [random_weight(form, 6, 64, x.dtype, "cpu") for form in forms]
    assert all(weights.is_readable(weight, x) for weight in readable)
    others = [
        plain.float(),
        laid_out(plain, "padded rows"),
        laid_out(plain, "offset"),
        transposed[1:5],
        transposed[:5],
        replace(eight, scales=eight.scales[:1]),
        replace(eight, scales=eight.scales.double()),
        replace(eight, zeros=zeroed.zeros),
        replace(eight, data=laid_out(eight.data, "offset")),
        replace(zeroed, zeros=zeroed.zeros[:0]),
        replace(zeroed, block=(1, 32)),
        replace(four, block=(FLAT, 48)),
        replace(four, block=(FLAT, 32)),
        replace(four, nested=four.nested._replace(code=four.nested.code[:16])),
    ]
    assert [index for index, weight in enumerate(others) if weights.is_readable(weight, x)] == []
    assert not any(weights.is_readable(weight, x.float()) for weight in (eight, four))
    assert not any(weights.is_readable(weight, x[:, :32]) for weight in readable)

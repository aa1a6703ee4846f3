"""The activation with a bias and dropout, against torch's operators in fp64."""

import pytest
import torch

from fastpatch.ops.activation.activations import ACTIVATIONS, GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.hidden_units import hidden_units
from fastpatch.ops.dropout.masks import factors, levels_of, new_seed
from support import FLOATS, LAYOUTS, assert_rounded, doubled, laid_out, with_gradients


def check(gate, up, bias, activation, rate):
    seed, drop = new_seed(gate.device) if rate else None, (2, levels_of(rate))

    def exact(gate, up, bias):
        units = ACTIVATIONS[activation](gate if bias is None else gate + bias) * (1 if up is None else up)
        return units * factors(seed, *drop, gate.shape) if rate else units

    tensors, incoming = [gate, up, bias], torch.randn_like(gate) + 0.5
    results = with_gradients(lambda *x: hidden_units(*x, seed, activation, *drop), tensors, incoming)
    for x, wanted in zip(results, with_gradients(exact, doubled(tensors), incoming), strict=True):
        assert_rounded(x, wanted, gate.dtype, roundings=4)
    again = with_gradients(lambda *x: hidden_units(*x, seed, activation, *drop), tensors, incoming)
    assert all(map(torch.equal, again, results))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("activation", "is_gated", "has_bias", "rate"),
    [(GELU, False, True, 0), (GELU_TANH, True, False, 0.1), (RELU, False, False, 0.3), (SILU, True, True, 0.5)],
)
@pytest.mark.parametrize(("rows", "width"), [(20001, 8), (3, 264), (1501, 3080)])
def test_values_and_gradients(device, rows, width, activation, is_gated, has_bias, rate, dtype):
    gate, up = torch.randn(rows if device == "cuda" else 3, 2 * width, device=device, dtype=dtype).chunk(2, 1)
    check(gate, up if is_gated else None, torch.randn(width, device=device) if has_bias else None, activation, rate)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((3, 5, 72), (3, 5, 72), (72,))]
    check(*[laid_out(x, layout) for x in tensors], GELU, 0.1)

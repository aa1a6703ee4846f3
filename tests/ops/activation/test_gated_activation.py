"""Gated and plain activations against their formulas in fp64."""

import math

import pytest
import torch

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from support import FLOATS, LAYOUTS, assert_rounded, doubled, laid_out, with_gradients

FORMULAS = {
    SILU: lambda x: x / (1 + (-x).exp()),
    GELU: lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    GELU_TANH: lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    RELU: lambda x: x * (x > 0),
}


def check(activation, gate, up, incoming):
    def exact(gate, up):
        return FORMULAS[activation](gate) * (1 if up is None else up)

    results = with_gradients(lambda gate, up: gated_activation(gate, up, activation), [gate, up], incoming)
    for result, expected in zip(results, with_gradients(exact, doubled([gate, up]), incoming), strict=True):
        assert result.dtype == gate.dtype
        assert_rounded(result, expected)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", FORMULAS)
def test_values_and_gradients(device, activation, dtype, gated, scale):
    gate, up, incoming = torch.randn(3, 5, 7, 264, device=device, dtype=dtype)
    check(activation, gate * scale, up if gated else None, incoming)


@pytest.mark.parametrize("width", [1, 33, 1024])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, width):
    tensors = torch.randn(3, 4, 9, width, device=device, dtype=torch.bfloat16)
    check(SILU, *(laid_out(x, layout) for x in tensors))


def test_halves_of_a_merged_projection(device):
    gate, up = torch.randn(3, 11, 512, device=device, dtype=torch.float16).chunk(2, -1)
    check(GELU_TANH, gate, up, torch.randn_like(gate))


@pytest.mark.parametrize("activation", FORMULAS)
def test_extremes(device, activation):
    out = gated_activation(torch.tensor([-1e30, 1e30, math.nan], device=device), None, activation)
    torch.testing.assert_close(out.cpu(), torch.tensor([0, 1e30, math.nan]), equal_nan=True)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    gate = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16)
    tail = gate[-16:].double()
    assert_rounded(gated_activation(gate, gate, SILU)[-16:], FORMULAS[SILU](tail) * tail)

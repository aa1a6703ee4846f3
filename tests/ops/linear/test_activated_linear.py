"""A linear layer and its activation in one launch, against fp64."""

import pytest
import torch

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear.activated_linear import activated_linear
from support import HALVES, LAYOUTS, assert_rounded, doubled, laid_out, launched_kernels

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    if not has_wgmma(0):
        pytest.skip("only Hopper has this kernel")


def operands(rows, columns, depth, dtype):
    x, weight, bias = (torch.randn(shape, device="cuda") for shape in ((rows, depth), (columns, depth), columns))
    return x.to(dtype), (2 * weight * depth**-0.5).to(dtype), bias.to(dtype)


def check(tensors, activation):
    assert_rounded(activated_linear(*tensors, activation), activated_linear.reference(*doubled(tensors), activation))


@pytest.mark.parametrize("activation", [GELU, GELU_TANH, RELU, SILU])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (17, 72, 40), (197, 3072, 768), (385, 1000, 1032), (4100, 3072, 768), (40001, 264, 64)]
)
def test_values(shape, dtype, activation):
    x, weight, bias = operands(*shape, dtype)
    check((x, weight, bias), activation)
    check((x, weight, None), activation)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_reaches_the_kernel(layout):
    x, weight, bias = operands(300, 136, 72, torch.bfloat16)
    with launched_kernels() as names:
        check((laid_out(x.view(3, 100, 72), layout), laid_out(weight, layout), laid_out(bias, "offset")), GELU)
    assert names == ["activated_linear"]


@pytest.mark.parametrize("rows", [130, 20000])
def test_a_nan_stays_in_its_row_and_runs_repeat(rows):
    x, weight, bias = operands(rows, 1536, 392, torch.float16)
    clean = activated_linear(x, weight, bias, RELU)
    x[77, 391] = torch.nan
    out = activated_linear(x, weight, bias, RELU)
    assert out[77].isnan().all()
    out[77] = clean[77]
    assert torch.equal(out, clean)

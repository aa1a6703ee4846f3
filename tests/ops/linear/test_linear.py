"""Linear layers that share a launch with each other and with their neighbours, against fp64."""

import pytest
import torch

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear import linear as op
from fastpatch.ops.linear.linear import NO_ACTIVATION, linear
from fastpatch.ops.linear.tiling import PERSISTENT, SPLIT_TILES, Tiling
from support import HALVES, LAYOUTS, assert_as_accurate, assert_rounded, doubled, laid_out, launched_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:fastpatch.*float64")]

SHAPES = [(1, 8, 520), (17, 72, 584), (197, 3072, 768), (385, 1000, 1032), (4100, 776, 768), (40001, 264, 520)]
TILINGS = [(torch.bfloat16, PERSISTENT)] + [
    (dtype, Tiling(tile, splits))
    for dtype in (torch.bfloat16, torch.float32)
    for tile in SPLIT_TILES[dtype.itemsize]
    for splits in (1, 3, 6)
]


@pytest.fixture(autouse=True)
def hopper():
    if not has_wgmma(0):
        pytest.skip("only Hopper has this kernel")


def operands(rows, widths, depth, dtype, has_biases=True):
    def noise(*shape, scale=1.0):
        return (scale * torch.randn(shape, device="cuda")).to(dtype)

    spare = [None] * (3 - len(widths))
    weights = [noise(width, depth, scale=2 * depth**-0.5) for width in widths]
    return noise(rows, depth), *weights, *spare, *(noise(width) if has_biases else None for width in widths), *spare


def check(tensors, residual=None, activation=NO_ACTIVATION):
    exact = linear.reference(*doubled([*tensors, residual]), activation)
    results = linear(*tensors, residual, activation), linear.reference(*tensors, residual, activation), exact
    for ours, stock, expected in zip(*results, strict=True):
        # In fp32 the sums' own roundings show, as they do in stock's.
        assert_rounded(ours, expected, roundings=8 if ours.dtype is torch.float32 else 2)
        if ours.numel() >= 4096:
            assert_as_accurate(ours, stock, expected)


def check_all_forms(rows, columns, depth, dtype):
    for has_biases in (True, False):
        check(operands(rows, (columns, 40, columns + 64), depth, dtype, has_biases))
        check(operands(rows, (136, columns), depth, dtype, has_biases))
        single = operands(rows, (columns,), depth, dtype, has_biases)
        check(single)
        check(single, torch.randn(rows, columns, device="cuda", dtype=dtype))
        for activation in GELU, GELU_TANH, RELU, SILU:
            check(single, None, activation)
            check(operands(rows, (columns, columns), depth, dtype, has_biases), None, activation)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("shape", [*SHAPES, (3, 8, 8), (130, 72, 40), (6000, 2048, 2048)])
def test_values(shape, dtype):
    check_all_forms(*shape, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(17, 72, 72), (64, 2048, 8192), (40, 9000, 520), (100, 776, 2056), (256, 1000, 1032)]
)
def test_values_in_a_decode_step(shape, dtype, monkeypatch):
    def streamed(*args):
        op.stream_into(results := op.linear.allocate(*args), *args)
        return results

    streamed.reference = linear.reference
    monkeypatch.setitem(globals(), "linear", streamed)
    check_all_forms(*shape, dtype)


@pytest.mark.parametrize(("dtype", "tiling"), TILINGS, ids=str)
def test_each_tiling_at_any_shape(dtype, tiling, monkeypatch):
    monkeypatch.setattr(op, "tiling_for", lambda *_: tiling)
    for shape in SHAPES:
        check_all_forms(*shape, dtype)


@pytest.mark.parametrize("rows", [1, 32, 5000])
@pytest.mark.parametrize("depth", [64, 384, 14336])
@pytest.mark.parametrize("spread", ["normal", "positive", "wide"])
def test_fp32_is_as_accurate_as_cublas(rows, depth, spread):
    """Terms of one sign show a rounding toward zero, which would otherwise cancel."""
    x, weight, *others = operands(rows, (4096,), depth, torch.float32, has_biases=False)
    if spread == "positive":
        x, weight = x.abs(), weight.abs()
    elif spread == "wide":
        x, weight = 1e20 * x * torch.randn_like(x).mul(3).exp(), 1e-25 * weight
    with launched_kernels() as names:
        (ours,) = linear(x, weight, *others, None, NO_ACTIVATION)
    assert names == ["linear_split"]
    assert_as_accurate(ours, x @ weight.T, x.double() @ weight.double().T)


def test_whoever_allows_tf32_keeps_its_speed(monkeypatch):
    tensors = operands(300, (136,), 72, torch.float32)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert linear.choose(*tensors, None, NO_ACTIVATION) is linear.reference


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_reaches_the_kernel(layout):
    x, weight, _, _, bias, _, _ = operands(300, (136,), 72, torch.bfloat16)
    tensors = laid_out(x.view(3, 100, 72), layout), laid_out(weight, layout), None, None, laid_out(bias, "offset")
    with launched_kernels() as names:
        check((*tensors, None, None), laid_out(torch.randn(3, 100, 136).to(x), layout))
    assert names == ["linear_split"]


def test_a_residual_that_is_broadcast_and_rows_that_are_missing_take_the_reference():
    tensors = operands(30, (136,), 72, torch.bfloat16)
    check(tensors, torch.randn(136).to(tensors[0]))
    assert linear(tensors[0][:0], *tensors[1:], None, GELU)[0].shape == (0, 136)


@pytest.mark.parametrize("rows", [100, 130, 20000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_nan_stays_in_its_row_and_runs_repeat(rows, dtype):
    x, *others = operands(rows, (1536,), 1032, dtype)
    (clean,) = linear(x, *others, None, RELU)
    x[77, 1031] = x.new_zeros(()) / 0  # The GPU's own NaN has all its bits set.
    (out,) = linear(x, *others, None, RELU)
    assert out[77].isnan().all()
    out[77] = clean[77]
    assert torch.equal(out, clean)


def test_a_large_product_gets_its_tanh_gelu_from_cublas():
    x, weight, bias = (torch.randn(shape, device="cuda").half() / 4 for shape in ((2, 8192, 512), (8192, 512), 8192))
    with launched_kernels() as kernels:
        (ours,) = linear(x, weight, None, None, bias, None, None, None, GELU_TANH)
    assert not kernels
    assert_rounded(
        ours[:, :64], linear(*doubled([x[:, :64], weight]), None, None, bias.double(), *[None] * 3, GELU_TANH)[0]
    )

import numpy as np
import pytest
import torch

from fastpatch import ops
from support import FLOATS, assert_rounded, laid_out, with_gradients

# Lengths that reach every group size from 1 to 1024, at strides below, at and above a warp.
LENGTHS = [1, 7, 13, 30, 50, 100, 250, 500, 1000, 2000, 4000, 8000, 9001]
INNERS = [1, 2, 3, 8, 16, 32, 70]
BITWISE = {"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor}


def shapes(inner):
    return [(5, length, inner) for length in LENGTHS]


def reversed_cumsum(x, dim):
    return x.flip(dim).cumsum(dim).flip(dim)


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(device, inner, dtype):
    for shape in shapes(inner):
        x = (torch.randn(shape, device=device) + 0.5).to(dtype)
        assert_rounded(ops.reduce(x, "sum", 1), x.double().sum(1))
        assert torch.equal(ops.reduce(x, "max", 1), x.amax(1))
        assert torch.equal(ops.reduce(x, "min", -2), x.amin(1))
        assert_rounded(ops.cumsum(x, 1), x.double().cumsum(1), roundings=8 if dtype is torch.float32 else 1)
        assert_rounded(ops.cumsum(x, 1, reverse=True), reversed_cumsum(x.double(), 1), roundings=8)


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact(device, inner, dtype):
    for shape in shapes(inner):
        x = torch.randint(-(2**30), 2**30, shape, device=device, dtype=dtype) << (16 * (dtype is torch.int64))
        for op, expected in [("sum", x.sum(1)), ("max", x.amax(1)), ("min", x.amin(1))]:
            torch.testing.assert_close(ops.reduce(x, op, 1), expected, rtol=0, atol=0)
        assert torch.equal(ops.cumsum(x, 1), x.cumsum(1))
        assert torch.equal(ops.cumsum(x, 1, True), reversed_cumsum(x, 1))
        # Rare bits, or a long "or" would be all ones whichever elements it read.
        rare = x * (torch.rand(shape, device=device) < 2 / shape[1])
        for op, data in [("bitor", rare), ("bitand", ~rare), ("bitxor", x)]:
            assert np.array_equal(ops.reduce(data, op, 1).cpu(), BITWISE[op].reduce(data.cpu().numpy(), 1))


@pytest.mark.parametrize(("shape", "dim"), [((3_000_001,), 0), ((200_003, 5), 0), ((70_001, 3), 1), ((2, 3, 4, 5), 2)])
def test_long_axes_and_strided_input(device, shape, dim):
    x = laid_out(torch.randint(-99, 99, shape, device=device), "every other")
    assert torch.equal(ops.reduce(x, "sum", dim), x.sum(dim))
    assert torch.equal(ops.reduce(x, "min", dim), x.amin(dim))
    assert torch.equal(ops.cumsum(x, dim), x.cumsum(dim))
    assert torch.equal(ops.cumsum(x, dim, True), reversed_cumsum(x, dim))


def test_half_types_accumulate_in_fp32(device):
    ones = torch.ones(4096, device=device, dtype=torch.bfloat16)
    assert ops.reduce(ones, "sum", 0) == ops.cumsum(ones, 0)[-1] == 4096


def test_nan_infinity_and_empty_input(device):
    x = torch.randn(3, 700, device=device)
    x[0, 333], x[1] = torch.nan, -torch.inf
    torch.testing.assert_close(ops.reduce(x, "max", 1), x.amax(1), equal_nan=True)
    torch.testing.assert_close(ops.reduce(x, "min", 1), x.amin(1), equal_nan=True)
    torch.testing.assert_close(ops.cumsum(x, 1), x.cumsum(1), equal_nan=True, atol=1e-4, rtol=0)
    empty = torch.zeros(2, 0, device=device, dtype=torch.int32)
    assert ops.reduce(empty, "sum", 1).tolist() == [0, 0] and ops.reduce(empty, "bitand", 1).tolist() == [-1, -1]
    assert ops.cumsum(empty, 1).shape == (2, 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.reduce(x, "sum", 1), lambda x: x.sum(1)),
        (lambda x: ops.reduce(x, "max", 1), lambda x: x.amax(1)),
        (lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1)),
        (lambda x: ops.cumsum(x, 1, True), lambda x: reversed_cumsum(x, 1)),
    ],
)
def test_gradients(device, ours, theirs):
    x = torch.randn(4, 50, 6, device=device).round()  # with ties
    incoming = torch.randn_like(theirs(x))
    torch.testing.assert_close(with_gradients(ours, [x], incoming), with_gradients(theirs, [x], incoming))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 5, device="cuda", dtype=torch.bfloat16)
    x[3], x[-2] = 1, 2
    assert ops.reduce(x, "sum", 0) == 3
    assert ops.cumsum(x, 0)[-4:].tolist() == [1, 1, 3, 3]

"""A linear layer on a quantised weight, against fp64 on the dequantised one."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from random_weights import FORMATS, portable_tiles, random_weight

from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.ops.core.library import has_tensor_cores
from fastpatch.ops.linear import packed_linear as op
from fastpatch.ops.linear import packed_tiling
from fastpatch.ops.linear.packed_linear import packed_linear
from fastpatch.ops.linear.unpack import as_matrix
from support import FLOATS, assert_rounded, laid_out

PACKED = FORMATS[2:]


@pytest.fixture(params=["own", "wide", "portable"])
def tiles(request, monkeypatch):
    """Each kind of tile that this GPU can run. Nothing may be unpacked."""
    if not has_tensor_cores(0):
        pytest.skip("tiles need compute capability 8.0")
    monkeypatch.delattr(op, "unpacked")
    monkeypatch.setattr(packed_tiling, "_unpacked_estimate", lambda _: math.inf)
    if request.param == "wide":
        monkeypatch.setattr(packed_tiling, "_HOPPER_TILES", dict.fromkeys(packed_tiling._HOPPER_TILES, (256,)))
    packed_tiling.packed_tiling.cache_clear()
    with portable_tiles() if request.param == "portable" else contextlib.nullcontext():
        yield
    packed_tiling.packed_tiling.cache_clear()


def check(x, weight, bias=None):
    result = packed_linear(x, weight, bias)
    assert result.dtype is x.dtype
    assert_rounded(result, F.linear(x.double(), weight.dequantize().double(), None if bias is None else bias.double()))
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("form", PACKED)
def test_tiles_of_every_size(tiles, form):
    for rows, inputs, outputs in [(1, 32, 2), (13, 2080, 301), (32, 64, 520), (47, 1408, 30), (128, 608, 258)]:
        for dtype in torch.float16, torch.bfloat16:
            x, bias = torch.randn(rows, inputs).to("cuda", dtype), torch.randn(outputs).to("cuda", dtype)
            check(x, random_weight(form, outputs + 5, inputs, dtype, "cuda")[5:], bias if rows % 2 else None)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "inputs", "outputs"), [("nested 4-bit", 4096, 5000), ("int8", 144, 70000)])
def test_blocks_that_take_several_tiles_repeat_their_bits(tiles, form, inputs, outputs):
    weight = random_weight(form, outputs, inputs, torch.bfloat16, "cuda")
    for rows in 9, 30, 60, min(300, packed_tiling.most_rows(weight.data)):
        x = torch.randn(rows, inputs, device="cuda").bfloat16()
        assert torch.equal(check(x, weight), packed_linear(x, weight))


@pytest.mark.gpu
def test_small_scales_keep_their_precision_in_fp16(tiles):
    weight = random_weight("fp8 blocks", 64, 256, torch.float16, "cuda")
    check(torch.randn(20, 256, device="cuda").half() * 100, replace(weight, scales=weight.scales / 300))


@pytest.mark.gpu
def test_a_launch_list_repeats_it_on_other_tensors(tiles):
    xs = torch.randn(2, 20, 1024, device="cuda").half()
    first, second = (random_weight("int4 with zeros by 64", 40, 1024, xs.dtype, "cuda") for _ in range(2))
    with torch.no_grad(), LaunchList(xs[0], *first.tensors[:3]) as launches:
        launches.finish(packed_linear(xs[0], first))
    assert torch.equal(launches.run(xs[1], *second.tensors[:3])[0], packed_linear(xs[1], second))


@pytest.mark.gpu
@pytest.mark.parametrize("form", PACKED)
def test_unpacking_is_exact(form):
    for dtype, inputs in zip(FLOATS, (32, 1120, 2048), strict=True):
        weight = random_weight(form, 45, inputs, torch.bfloat16, "cuda")[3:]
        assert torch.equal(as_matrix(weight, dtype), weight.dequantize().to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [3, 550])
def test_values_and_gradients(device, dtype, rows):
    weight = random_weight("fp8 blocks", 24, 64, dtype, device)
    weight.scales.requires_grad_()
    x = laid_out(torch.randn(2, rows, 64, device=device).to(dtype), "padded rows").requires_grad_()
    bias, grad = torch.randn(24, device=device, requires_grad=True), torch.randn(2, rows, 24, device=device).to(dtype)
    check(x, weight, bias).backward(grad)
    assert_rounded(x.grad, grad.double() @ weight.dequantize().double())
    assert_rounded(bias.grad, grad.double().sum((0, 1)), dtype, roundings=4)
    assert weight.scales.grad is None


@pytest.mark.parametrize("is_for_hopper", [False, True])
def test_every_block_of_a_tile_has_a_slot(is_for_hopper):
    for rows, inputs, width in [(8, 4096, 28672), (32, 14336, 4096), (500, 2880, 1024), (70, 64, 90000)]:
        shape, stages = packed_tiling.PackedShape(rows, inputs, (width,), 4, False), -(-inputs // 128)
        for _, tiling in packed_tiling._estimates(shape, is_for_hopper, 132):
            across = -(-width // tiling.outputs)
            starts = range(0, across * -(-rows // tiling.rows) * stages, stages)
            slots = max((start + stages - 1) // tiling.span - start // tiling.span + 1 for start in starts)
            assert slots * rows * across * tiling.outputs <= tiling.scratch

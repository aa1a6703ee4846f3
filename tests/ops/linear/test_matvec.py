"""A decode step's linear layers, and each step that shares their launch, against fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.matvec import Layer, Matvec, Norm
from fastpatch.ops.norm import norm_kernel
from support import HALVES, assert_rounded, doubled, laid_out


def noise(like, *shape):
    return torch.randn(shape, device=like.device).to(like.dtype)


def unwritten(like, *shape):
    return like.new_full(shape, math.nan)


def layer_on(x, outputs, biased=False, has_result=False):
    rows, inputs = x.shape
    out = laid_out(unwritten(x, rows, outputs), "padded rows")
    result = unwritten(x, rows, outputs) if has_result else None
    return Layer(noise(x, outputs, inputs) / inputs**0.5, noise(x, outputs) if biased else None, out, result)


def run_and_check_products(launch):
    launch.run()
    x = launch.norm.out if launch.norm else launch.x
    for layer in launch.layers:
        assert_rounded(layer.out, F.linear(*doubled((x, layer.weight, layer.bias))))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "biased"), [(1, False), (3, True), (8, False), (9, True), (16, False)])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (72, 101), (768, 200), (2056, 17), (14336, 64)])
def test_values(device, dtype, rows, biased, inputs, outputs):
    x = torch.randn(rows, inputs, device=device).to(dtype)
    run_and_check_products(Matvec(x, layers=[layer_on(x, outputs, biased)]))


@pytest.mark.parametrize("outputs", [(64, 16), (13, 1, 30), (16384, 512, 520)], ids=str)
@pytest.mark.parametrize("rows", [2, 11])
def test_layers_that_share_a_launch(device, outputs, rows):
    x = torch.randn(rows, 1288, device=device).half()
    run_and_check_products(Matvec(x, layers=[layer_on(x, size, i % 2) for i, size in enumerate(outputs)]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 8), (1, 4096), (2, 4104), (2, 776), (2, 16384), (12, 264)])
@pytest.mark.parametrize(("offset", "rounding"), [(0.0, norm_kernel.TO_INPUT), (1.0, norm_kernel.UNROUNDED)])
def test_after_a_norm(device, dtype, rows, inputs, offset, rounding):
    x = ((torch.randn(rows, inputs, device=device) + 1) * torch.logspace(-2, 4, rows, device=device)[:, None]).to(dtype)
    norm = Norm(noise(x, inputs), unwritten(x, rows, inputs), 1e-4, offset, rounding)
    run_and_check_products(Matvec(x, norm, [layer_on(x, 300), layer_on(x, 21, biased=True)]))
    assert_rounded(norm.out, F.rms_norm(x.double(), [inputs], norm.weight.double() + offset, norm.eps))


@pytest.mark.parametrize("rows", [1, 5, 16])
def test_before_a_residual_add(device, rows):
    x = torch.randn(rows, 520, device=device).bfloat16()
    layer, residual = layer_on(x, 203, biased=True, has_result=True), noise(x, rows, 203)
    run_and_check_products(Matvec(x, None, [layer], matvec.ADD, residual))
    assert torch.equal(layer.result, layer.out + residual)


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
@pytest.mark.parametrize(("rows", "gated"), [(1, True), (13, True), (3, False)])
def test_before_an_activation(device, activation, rows, gated):
    x = torch.randn(rows, 264, device=device).half()
    layers = [layer_on(x, 203, has_result=True), layer_on(x, 203, biased=True)][: 1 + gated]
    run_and_check_products(Matvec(x, None, layers, matvec.GATE if gated else matvec.ACTIVATE, activation=activation))
    expected = ACTIVATIONS[activation](layers[0].out.double()) * (layers[1].out.double() if gated else 1)
    assert_rounded(layers[0].result, expected)


@pytest.mark.parametrize(("size", "rotated"), [(128, 128), (96, 24), (6, 6), (64, 0)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rows", "table_rows"), [(3, 1), (10, 10)])
def test_before_rope_and_a_cache_write(device, size, rotated, interleaved, rows, table_rows):
    x = torch.randn(rows, 136, device=device).bfloat16()
    q, k, v = (layer_on(x, heads * size, True, turns and rotated) for heads, turns in [(5, 1), (3, 1), (3, 0)])
    k.cache, v.cache = caches = noise(x, 2, rows, 3, 7, size)
    expected, (cos, sin) = caches.clone(), noise(x, 2, table_rows, rotated)
    launch = Matvec(x, None, [q, k, v], head_size=size, position=torch.tensor(4, device=device))
    if rotated:
        launch.epilogue, launch.tables, launch.interleaved = matvec.ROTATE, (cos, sin), interleaved
    run_and_check_products(launch)
    for layer in (q, k) if rotated else ():
        heads, feature = layer.out.double().view(rows, -1, size), torch.arange(rotated, device=device)
        partner = feature ^ 1 if interleaved else feature.roll(rotated // 2)
        turned = heads[..., feature] * cos[:, None] + heads[..., partner] * sin[:, None] * (feature - partner).sign()
        assert_rounded(layer.result.view(heads.shape), torch.cat([turned, heads[..., rotated:]], -1))
    expected[:, :, :, 4] = torch.stack([k.result if rotated else k.out, v.out]).view(2, rows, 3, size)
    assert torch.equal(caches, expected)


@pytest.mark.gpu
def test_a_chain_in_a_graph_waits_for_each_input():
    x = first = torch.randn(1, 2048, device="cuda").half()
    launches, graph = [], torch.cuda.CUDAGraph()
    for index in range(12):
        norm = Norm(noise(x, 2048), unwritten(x, 1, 2048), 1e-6, 0.0, norm_kernel.TO_INPUT) if index % 2 else None
        launches.append(Matvec(x, norm, [layer_on(x, 2048, has_result=True)], matvec.ADD, x))
        x = launches[-1].layers[0].result
    with torch.cuda.graph(graph):
        for launch in launches:
            launch.run()
    for _ in range(3):
        first.normal_()
        graph.replay()
        for launch in launches:
            x, (layer,) = launch.x.double(), launch.layers
            normed = F.rms_norm(x, [2048], launch.norm.weight.double(), 1e-6) if launch.norm else x
            assert_rounded(layer.result, x + F.linear(normed, layer.weight.double()))


@pytest.mark.gpu
def test_what_is_left_to_cublas():
    x, weight = torch.randn(2, 64, device="cuda").half(), torch.randn(16, 64, device="cuda").half()
    assert matvec.takes(x, weight, None)
    others = [
        (x.repeat(9, 1), weight),
        (x.float(), weight.float()),
        (x[:, :32], weight),
        (x, laid_out(weight, "offset")),
    ]
    assert not any(matvec.takes(*operands) for operands in others)

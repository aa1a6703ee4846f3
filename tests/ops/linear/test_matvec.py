"""A decode step's linear layers, and each step that shares their launch, against fp64."""

import math

import pytest
import torch
import torch.nn.functional as F
from random_weights import FORMATS, random_weight

from fastpatch.ops.activation.activations import ACTIVATIONS
from fastpatch.ops.linear import matvec, weights
from fastpatch.ops.linear.matvec import Adapter, Layer, Matvec, Norm, Sandwich, Scaling
from fastpatch.ops.norm import norm_kernel
from fastpatch.programs.decode.matvecs import joined
from support import FLOATS, assert_rounded, doubled, laid_out

pytestmark = pytest.mark.tensor_cores


def noise(like, *shape):
    return torch.randn(shape, device=like.device).to(like.dtype)


def unwritten(like, *shape):
    return like.new_full(shape, math.nan)


def layer_on(x, outputs, biased=False, has_result=False, form="plain"):
    rows, inputs = x.shape
    out = laid_out(unwritten(x, rows, outputs), "padded rows")
    result = unwritten(x, rows, outputs) if has_result else None
    weight = random_weight(form, outputs, inputs, x.dtype, x.device)
    assert matvec.takes_weight(x, weight)
    return Layer(weight, noise(x, outputs) if biased else None, out, result)


def adapt(layer, rank, dtype):
    (outputs, inputs), like = layer.weight.shape, layer.out.to(dtype)
    down, up = noise(like, rank, inputs) / inputs**0.5, noise(like, outputs, rank) / rank**0.5
    layer.adapter = Adapter(down, up, 1.5, unwritten(layer.out, *layer.out.shape))


def norm_on(x, center=False, offset=0.0, rounding=norm_kernel.UNROUNDED):
    bias = noise(x, x.shape[1]) if center else None
    return Norm(noise(x, x.shape[1]), unwritten(x, *x.shape), 1e-4, offset, rounding, bias, center)


def check_norm(x, norm):
    x, weight, bias = doubled((x, norm.weight, norm.bias))
    operands = x, x.shape[1:], weight + norm.offset
    assert_rounded(
        norm.out, F.layer_norm(*operands, bias, norm.eps) if norm.center else F.rms_norm(*operands, norm.eps)
    )


def run_and_check_products(launch):
    launch.run()
    x = launch.input.double()
    # In fp32, sums have no bits to spare. The CPU's BLAS may add every term in turn, where the kernel adds in a tree.
    roundings = 2 + (x.shape[1] ** 0.5 / (8 if x.is_cuda else 2) if launch.x.dtype is torch.float32 else 0)
    for layer in launch.layers:
        weight, (bias,) = weights.dequantized(layer.weight, x.dtype), doubled([layer.bias])
        assert_rounded(layer.out, F.linear(x, weight, bias), roundings=roundings)
        if adapter := layer.adapter:
            change = x @ adapter.down.double().T @ adapter.up.double().T * adapter.scale
            assert_rounded(adapter.out, layer.out + change, roundings=roundings)
        if scaling := layer.scaling:
            assert_rounded(scaling.out, (layer.adapter or layer).out.double() * scaling.factor)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "biased"), [(1, False), (3, True), (8, False), (9, True), (16, False)])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (72, 101), (768, 200), (2056, 17), (14336, 64)])
def test_values(device, dtype, rows, biased, inputs, outputs):
    x = torch.randn(rows, inputs, device=device).to(dtype)
    run_and_check_products(Matvec(x, layers=[layer_on(x, outputs, biased)]))


@pytest.mark.parametrize("form", FORMATS[1:])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [
        (1, 64, (6,), torch.float16),
        (1, 896, (2210, 34), torch.bfloat16),
        (3, 4928, (18, 2, 30, 8), torch.float16),
        (7, 3136, (40,), torch.bfloat16),
        (8, 512, (4400,), torch.bfloat16),
        (16, 1152, (70, 22), torch.float16),
    ],
    ids=str,
)
def test_weight_formats(device, form, rows, inputs, outputs, dtype):
    for x in [torch.randn(rows, inputs, device=device).to(t) for t in (dtype, torch.float32)][
        : 1 + (form == "transposed")
    ]:
        run_and_check_products(
            Matvec(x, layers=[layer_on(x, size, i % 2, form=form) for i, size in enumerate(outputs)])
        )


@pytest.mark.parametrize("form", ["nested 4-bit", "fp8 blocks"])
@pytest.mark.parametrize(("rows", "outputs"), [(6, 42), (9, 264), (37, 30), (130, 24)])
def test_packed_weights_keep_every_epilogue_at_many_rows(device, form, rows, outputs):
    x = torch.randn(rows, 576, device=device).bfloat16()
    first, second = layer_on(x, outputs, True, True, form), layer_on(x, outputs, True, form=form)
    run_and_check_products(launch := Matvec(x, norm_on(x), [first, second], matvec.ADD, noise(x, rows, outputs)))
    assert torch.equal(first.result, first.out + launch.residual)
    check_norm(x, launch.norm)
    for epilogue in matvec.GATE, matvec.ACTIVATE:
        run_and_check_products(Matvec(x, None, [first, second], epilogue))
        assert_rounded(first.result, F.silu(first.out.double()) * (second.out if epilogue == matvec.GATE else 1))
    (cos, sin), second.cache = noise(x, 2, rows, 6), x.new_zeros(rows, outputs // 6, 3, 6)
    rotation = {"tables": (cos, sin), "head_size": 6, "position": torch.tensor(1, device=device)}
    run_and_check_products(Matvec(x, None, [first, second], matvec.ROTATE, **rotation))
    heads = first.out.double().view(rows, -1, 6)
    turned = heads * cos[:, None] + torch.cat([-heads[..., 3:], heads[..., :3]], -1) * sin[:, None]
    assert_rounded(first.result.view(heads.shape), turned)
    assert torch.equal(second.cache[:, :, 1].flatten(1), second.out)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("cut", [50, 51])
def test_parts_of_a_layer_give_its_outputs(device, form, cut):
    x = torch.randn(2, 192, device=device).bfloat16()
    whole = layer_on(x, 2 * cut, biased=True, form=form)
    adapt(whole, 3, torch.float32)
    whole.scaling = Scaling(0.3, unwritten(x, 2, 2 * cut))
    gate, up = whole.part(cut, 2 * cut), whole.part(0, cut)
    gate.result = unwritten(x, 2, cut)
    run_and_check_products(Matvec(x, None, [gate, up], matvec.GATE))
    assert_rounded(
        whole.out, F.linear(x.double(), weights.dequantized(whole.weight, torch.float64), whole.bias.double())
    )
    assert_rounded(gate.result, F.silu(whole.last[:, cut:].double()) * whole.last[:, :cut])


@pytest.mark.parametrize(
    ("dtype", "adapters", "form"),
    [
        (torch.bfloat16, torch.float32, "plain"),
        (torch.bfloat16, torch.float32, "nested 4-bit"),
        (torch.bfloat16, torch.bfloat16, "fp8"),
        (torch.float16, torch.float16, "plain"),
        (torch.float32, torch.float32, "transposed"),
    ],
)
@pytest.mark.parametrize(("rows", "inputs", "normed"), [(1, 2112, True), (2, 8256, False), (11, 320, True)])
def test_adapters(device, dtype, adapters, form, rows, inputs, normed):
    x = torch.randn(rows, inputs, device=device).to(dtype)
    layers = [layer_on(x, size, has_result=size == 38, form=form) for size in (38, 6, 20, 16)]
    for layer, rank in zip(layers, (24, 0, 5, 4), strict=True):
        if rank:
            adapt(layer, rank, adapters)
            assert matvec.takes_adapter(x[:1], layer.weight, *layer.adapter[:2])
    launch = Matvec(x, norm_on(x) if normed else None, layers, matvec.ADD, noise(x, rows, 38))
    run_and_check_products(launch)
    assert torch.equal(layers[0].result, layers[0].adapter.out + launch.residual)
    if normed:
        check_norm(x, launch.norm)


@pytest.mark.parametrize("form", ["plain", "int8", "nested 4-bit"])
def test_many_outputs_with_a_prefetch_of_what_follows(device, form):
    x = torch.randn(2, 576 if form == "plain" else 1088, device=device).half()
    layer = layer_on(x, 24001 if x.is_cuda else 600, form=form)
    others = [layer.weight, layer.weight[1:], random_weight("transposed", 2, 8, x.dtype, device)]
    upcoming = [matvec.ByteRange(data, size // 3, size // 2) for data, size in map(weights.byte_range, others)]
    run_and_check_products(Matvec(x, layers=[layer], upcoming=upcoming))


@pytest.mark.parametrize("outputs", [(64, 16), (13, 1, 30), (16384, 512, 520)], ids=str)
@pytest.mark.parametrize("rows", [2, 11])
def test_layers_that_share_a_launch(device, outputs, rows):
    x = torch.randn(rows, 1288, device=device).half()
    run_and_check_products(Matvec(x, layers=[layer_on(x, size, i % 2) for i, size in enumerate(outputs)]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 8), (1, 4096), (2, 4104), (7, 776), (2, 16384), (12, 264)])
@pytest.mark.parametrize(
    "settings", [{"rounding": norm_kernel.TO_INPUT}, {"offset": 1.0}, {"center": True}], ids=["llama", "gemma", "layer"]
)
def test_after_a_norm(device, dtype, rows, inputs, settings):
    x = ((torch.randn(rows, inputs, device=device) + 1) * torch.logspace(-2, 4, rows, device=device)[:, None]).to(dtype)
    norm = norm_on(x, **settings)
    run_and_check_products(Matvec(x, norm, [layer_on(x, 44), layer_on(x, 21, biased=True)]))
    check_norm(x, norm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 2568), (3, 200), (9, 136)])
@pytest.mark.parametrize("after", ["nothing", "rms norm", "layer norm", "adapter"])
def test_after_a_sandwich_norm(device, dtype, rows, inputs, after):
    x = torch.randn(rows, inputs, device=device).to(dtype) * 5
    sandwich = Sandwich(norm_on(x, offset=1.0), noise(x, rows, inputs), unwritten(x, rows, inputs))
    norm, layer = None if after == "nothing" else norm_on(x, after == "layer norm"), layer_on(x, 30)
    if after == "adapter":
        adapt(layer, 8, torch.float32)
    run_and_check_products(Matvec(x, norm, [layer], sandwich=sandwich))
    check_norm(x, sandwich.norm)
    assert torch.equal(sandwich.total, sandwich.residual + sandwich.norm.out)
    if norm:
        check_norm(sandwich.total, norm)


@pytest.mark.parametrize("rows", [1, 5, 16])
def test_before_a_residual_add(device, rows):
    x = torch.randn(rows, 520, device=device).bfloat16()
    layer, residual = layer_on(x, 203, biased=True, has_result=True), noise(x, rows, 203)
    run_and_check_products(Matvec(x, None, [layer], matvec.ADD, residual))
    assert torch.equal(layer.result, layer.out + residual)


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
@pytest.mark.parametrize(("rows", "gated"), [(1, True), (13, True), (3, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_before_an_activation(device, activation, rows, gated, dtype):
    x = torch.randn(rows, 264, device=device).to(dtype)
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


@pytest.mark.parametrize("form", FORMATS)
def test_rope_and_the_cache_read_what_the_adapter_and_the_factor_give(device, form):
    x, cos, sin = (torch.randn(2, width, device=device).half() for width in (128, 16, 16))
    k, v = (layer_on(x, 48, has_result=turns, form=form) for turns in (True, False))
    adapt(k, 4, torch.float32)
    v.scaling = Scaling(0.125, unwritten(x, 2, 48))
    k.cache, v.cache = x.new_zeros(2, 2, 3, 5, 16)
    position = torch.tensor(2, device=device)
    run_and_check_products(Matvec(x, None, [k, v], matvec.ROTATE, tables=(cos, sin), head_size=16, position=position))
    heads = k.adapter.out.double().view(2, 3, 16)
    turned = heads * cos[:, None] + torch.cat([-heads[..., 8:], heads[..., :8]], -1) * sin[:, None]
    assert_rounded(k.cache[:, :, 2], turned)
    assert torch.equal(v.cache[:, :, 2].flatten(1), v.scaling.out)


def test_only_weights_of_one_kind_share_a_launch():
    x = torch.randn(1, 64).half()
    for first in FORMATS:
        launch = Matvec(x, layers=[layer_on(x, 2, form=first)])
        assert [form for form in FORMATS if joined(launch, Matvec(x, layers=[layer_on(x, 4, form=form)]))] == [first]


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
        (x.double(), weight.double()),
        (x[:, :32], weight),
        (x, laid_out(weight, "offset")),
    ]
    assert not any(matvec.takes(*operands) for operands in others)

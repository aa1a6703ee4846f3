"""Both kernels on packed experts, against fp64 on the dequantised weights."""

import pytest
import torch
import torch.nn.functional as F
from quantized_experts import FORMS, random_experts

from fastpatch.compat.experts import in_place
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.ops.linear.experts import Gate, Products
from support import assert_as_accurate, assert_rounded, launched_kernels, with_gradients

# tokens, slots of a token, experts, width, an expert's inner width
SMALL = (5, 2, 3, 128, 64)
LARGE = [(1, 4, 5, 2880, 320), (16, 16, 11, 192, 1088), (40, 2, 300, 64, 64), (700, 3, 4, 576, 192)]
sizes = pytest.mark.parametrize("size", [SMALL, *(pytest.param(size, marks=pytest.mark.gpu) for size in LARGE)])
cases = pytest.mark.parametrize(
    ("form", "dtype"), [*((form, torch.bfloat16) for form in FORMS), ("fp8 blocks", torch.half), ("mxfp4", torch.half)]
)
CLAMPED = Gate(True, sharpness=1.702, limit=1.0, low=-1.0, high=1.0, offset=1.0)


def case(device, size, form, dtype):
    if size in LARGE and device == "cpu":
        pytest.skip("for the kernels' tiles")
    tokens, slots, count, width, inner = size
    shapes = (2 * inner, width), (width, inner)
    (up, exact_up), (down, exact_down) = (random_experts(form, count, *shape, dtype, device) for shape in shapes)
    biases = [torch.randn(count, outputs, device=device) / 4 for outputs, _ in shapes]
    x, weights = torch.randn(tokens, width, device=device), torch.randn(tokens, slots, device=device).softmax(1)
    index = (torch.rand(tokens, slots, device=device) ** 2 * (count - 1)).long()
    index[3::16, 0], index[4::16, 1] = -1, count
    gate = CLAMPED if form in ("mxfp4", "swizzled") else Gate()

    def looped(x, weights, up_bias, down_bias):
        rows = x.new_zeros(tokens, slots, width)
        for expert in range(count):
            chosen = (index == expert).nonzero(as_tuple=True)
            product = F.linear(x[chosen[0]], exact_up[expert].to(x), up_bias[expert].to(x))
            rows[chosen] = F.linear(gate.reference(product), exact_down[expert].to(x), down_bias[expert].to(x))
        return (rows * weights[..., None]).sum(1)

    def block(x, weights, up_bias, down_bias):
        return expert_block(x, index, weights, ExpertWeights(up, up_bias, down, down_bias, False), gate)

    return (
        [x.to(dtype), weights.to(dtype), *biases],
        index,
        ExpertWeights(up, biases[0], down, biases[1], False),
        gate,
        block,
        looped,
    )


@sizes
@cases
def test_results(device, size, form, dtype):
    tensors, index, experts, gate, block, looped = case(device, size, form, dtype)
    stock, exact = looped(*tensors), looped(*(x.double() for x in tensors))
    assert_as_accurate(block(*tensors), stock, exact)
    if size[0] > 40:
        return
    x, weights = tensors[:2]
    if any(weight.block[1] >= weight.shape[2] for weight in (experts.up, experts.down)):
        assert in_place(x, index, weights, experts, gate.reference) is None
        experts, unbiased = experts._replace(up_bias=None, down_bias=None), [x, weights, *(0 * y for y in tensors[2:])]
        stock, exact = looped(*unbiased), looped(*(y.double() for y in unbiased))
    assert_as_accurate(in_place(x, index, weights, experts, gate.reference), stock, exact)
    product, gated = x.new_empty(index.numel(), 2 * size[4]), x.new_empty(index.numel(), size[4])
    Products(x, index, *experts[:2], None, False, product, gate, gated, upcoming=experts.down.data).run()
    assert_rounded(gated, gate.reference(product.double()))


@pytest.mark.parametrize("form", ["fp8 blocks", "swizzled"])
def test_gradients(device, form):
    tensors, _, _, _, block, looped = case(device, SMALL, form, torch.bfloat16)
    grad = torch.randn_like(tensors[0])
    ours, stock = with_gradients(block, tensors, grad), with_gradients(looped, tensors, grad)
    for results in zip(ours, stock, with_gradients(looped, [x.double() for x in tensors], grad.double()), strict=True):
        assert_as_accurate(*results, torch.bfloat16)


@pytest.mark.gpu
def test_a_graph_of_four_launches_follows_new_choices():
    tensors, index, _, _, block, _ = case("cuda", LARGE[3], "swizzled", torch.bfloat16)
    with launched_kernels() as names:
        block(*tensors)
    assert names == ["sort_slots", "tiled_products", "tiled_products", "add_slots"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block(*tensors)
    index.random_(4)
    graph.replay()
    assert torch.equal(out, block(*tensors))

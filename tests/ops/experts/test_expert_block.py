"""A block of experts against a loop over them, as transformers writes it."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation.activations import ACTIVATIONS, GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.experts import products
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.ops.experts.groups import sort_slots
from support import assert_as_accurate, launched_kernels, with_gradients

# tokens, slots of a token, experts, width, an expert's inner width
SIZES = [(1, 2, 3, 8, 8), (70, 3, 5, 72, 40)]
LARGE = [(500, 2, 3, 264, 136), (333, 10, 70, 512, 384), (3000, 4, 33, 1032, 200)]


@pytest.fixture(autouse=True)
def hopper_or_cpu(request, device):
    if device != "cpu" and not has_wgmma(0) and "portable" not in request.node.name:
        pytest.skip("only Hopper has the kernel")


def clamped(product):
    return F.silu(product[:, ::2].clamp(max=1)) * product[:, 1::2]


def case(device, size, dtype, has_bias=True):
    tokens, slots, experts, width, inner = size
    shapes = (tokens, width), (tokens, slots), (experts, 2 * inner, width), (experts, width, inner)
    x, weights, up, down = (torch.randn(shape, device=device) for shape in shapes)
    biases = [torch.randn(matrix.shape[:2], device=device) for matrix in (up, down) if has_bias]
    tensors = x, weights.softmax(1), up / width**0.5, down / inner**0.5, *biases
    # The groups are far from even, the last expert gets nothing, and some choices are out of range.
    index = (torch.rand(tokens, slots, device=device) ** 2 * (experts - 1)).long()
    index[3::16, 0], index[5::16, 1] = -1, experts
    return index, [tensor.to(dtype) for tensor in tensors]


def grouped(index, gate, transposed=False):
    def block(x, weights, up, down, up_bias=None, down_bias=None):
        up, down = (matrix.mT.contiguous() if transposed else matrix for matrix in (up, down))
        return expert_block(x, index, weights, ExpertWeights(up, up_bias, down, down_bias, transposed), gate)

    return block


def looped(index, gate):
    def block(x, weights, up, down, *biases):
        rows = x.new_zeros(*index.shape, x.shape[1])
        for expert in range(len(up)):
            up_bias, down_bias = [bias[expert] for bias in biases] or [None, None]
            chosen = (index == expert).nonzero(as_tuple=True)
            product = F.linear(x[chosen[0]], up[expert], up_bias)
            first, second = product.chunk(2, 1)
            hidden = gate(product) if callable(gate) else ACTIVATIONS[gate](first) * second
            rows[chosen] = F.linear(hidden, down[expert], down_bias)
        return (rows * weights[..., None]).sum(1)

    return block


@pytest.mark.parametrize("size", [*SIZES, *(pytest.param(size, marks=pytest.mark.gpu) for size in LARGE)])
@pytest.mark.parametrize(
    ("gate", "dtype", "transposed", "has_bias"),
    [
        (SILU, torch.bfloat16, False, False),
        (GELU, torch.half, True, True),
        (GELU_TANH, torch.bfloat16, False, True),
        (RELU, torch.half, False, False),
        (clamped, torch.bfloat16, True, True),
    ],
)
def test_results_and_gradients(device, size, gate, dtype, transposed, has_bias):
    if size in LARGE and device == "cpu":
        pytest.skip("for the kernel's tiles")
    index, tensors = case(device, size, dtype, has_bias)
    block, grad = grouped(index, gate, transposed), torch.randn_like(tensors[0])
    ours, stock = with_gradients(block, tensors, grad), with_gradients(looped(index, gate), tensors, grad)
    exact = with_gradients(looped(index, gate), [x.double() for x in tensors], grad.double())
    for results in zip(ours, stock, exact, strict=True):
        assert_as_accurate(*results)
    assert all(map(torch.equal, ours, with_gradients(block, tensors, grad)))
    assert_as_accurate(block(*tensors), stock[0], exact[0])


@pytest.mark.parametrize("size", [*SIZES, *LARGE])
@pytest.mark.parametrize(
    ("gate", "dtype", "transposed"),
    [(SILU, torch.half, False), (RELU, torch.bfloat16, True), (clamped, torch.half, True)],
)
def test_the_portable_kernel(device, size, gate, dtype, transposed, monkeypatch):
    if device == "cpu":
        pytest.skip("for the kernel's tiles")
    monkeypatch.setattr(products, "has_wgmma", lambda _: False)
    index, (x, weights, *frozen) = case(device, size, dtype)
    block, loop, grad = grouped(index, gate, transposed), looped(index, gate), torch.randn_like(x)
    with launched_kernels() as names:
        ours = with_gradients(lambda *given: block(*given, *frozen), [x, weights], grad)
    assert names.count("tiled_products") == 4
    stock = with_gradients(loop, [x, weights, *frozen], grad)
    exact = with_gradients(loop, [y.double() for y in (x, weights, *frozen)], grad.double())
    for results in zip(ours, stock, exact, strict=False):
        assert_as_accurate(*results)
    assert_as_accurate(block(x, weights, *frozen), stock[0], exact[0])


@pytest.mark.filterwarnings("ignore:fastpatch.*none for its gradient")
def test_second_derivatives(device):
    index, tensors = case(device, (20, 2, 4, 16, 8), torch.bfloat16)

    def second(block, tensors):
        def penalty(*tensors):
            grads = torch.autograd.grad(block(*tensors).square().sum(), tensors, create_graph=True)
            return sum(grad.float().square().sum() for grad in grads)

        return with_gradients(penalty, tensors, torch.ones((), device=device))[1:]

    ours, stock = second(grouped(index, SILU), tensors), second(looped(index, SILU), tensors)
    for results in zip(ours, stock, second(looped(index, SILU), [x.double() for x in tensors]), strict=True):
        assert_as_accurate(*results)


@pytest.mark.parametrize(("tokens", "slots", "experts"), [(1, 1, 1), (11, 3, 300), (4099, 7, 5)])
def test_slots_keep_their_order_in_a_group(device, tokens, slots, experts):
    index = torch.randint(-1, experts + 1, (tokens, slots))
    groups = [expert if 0 <= expert < experts else experts for expert in index.flatten().tolist()]
    order, starts = sort_slots(index.to(device), experts)
    assert order.flatten().tolist() == sorted(range(len(groups)), key=groups.__getitem__)
    assert starts.tolist() == [sum(group < own for group in groups) for own in range(experts + 2)]


def test_no_copy_of_the_tokens_is_kept(device):
    if device == "cpu":
        pytest.skip("the reference gathers them")
    index, tensors = case(device, SIZES[1], torch.bfloat16, has_bias=False)
    shapes = []
    noting = torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x)
    with noting, launched_kernels() as names:
        with_gradients(grouped(index, SILU), tensors, torch.randn_like(tensors[0]))
    assert names.count("grouped_products") == 6
    assert shapes and (index.numel(), tensors[0].shape[1]) not in shapes


def test_a_graph_follows_new_choices(device):
    if device == "cpu":
        pytest.skip("needs a capture")
    index, tensors = case(device, LARGE[0], torch.half)
    block, graph = grouped(index, SILU), torch.cuda.CUDAGraph()
    block(*tensors)
    with torch.cuda.graph(graph):
        out = block(*tensors)
    index.random_(3)
    graph.replay()
    assert torch.equal(out, block(*tensors))

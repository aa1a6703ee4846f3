"""The decode step's linear layer against fp64."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.matvec import fits_kernel, matvec
from support import HALVES, assert_rounded, doubled, laid_out


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "biased"), [(1, False), (3, True), (4, False)])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (72, 101), (768, 2048), (2056, 17), (14336, 64)])
def test_values(device, dtype, rows, biased, inputs, outputs):
    shapes = (rows, 1, inputs), (outputs, inputs), (outputs,)
    x, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    layer = weight, bias if biased else None
    assert_rounded(matvec(x, [layer])[0], F.linear(*doubled((x, *layer))))


@pytest.mark.parametrize("outputs", [(64, 16), (13, 1, 30), (4096, 512, 512)], ids=str)
def test_layers_that_share_a_launch(device, outputs):
    def noise(*shape):
        return torch.randn(shape, device=device).half()

    x, layers = noise(2, 1288), [(noise(size, 1288), noise(size) if i % 2 else None) for i, size in enumerate(outputs)]
    for out, layer in zip(matvec(x, layers), layers, strict=True):
        assert_rounded(out, F.linear(*doubled((x, *layer))))


@pytest.mark.gpu
def test_a_chain_in_a_graph_waits_for_each_input():
    weights, x = torch.randn(12, 2048, 2048, device="cuda").half() / 45, torch.randn(1, 2048, device="cuda").half()
    graph, steps = torch.cuda.CUDAGraph(), [x]
    with torch.cuda.graph(graph):
        for weight in weights:
            steps += matvec(steps[-1], [(weight, None)])
    for _ in range(3):
        x.normal_()
        graph.replay()
        for weight, before, after in zip(weights, steps, steps[1:], strict=False):
            assert_rounded(after, F.linear(before.double(), weight.double()))


@pytest.mark.gpu
def test_what_is_left_to_cublas():
    x, weight = torch.randn(2, 64, device="cuda").half(), torch.randn(16, 64, device="cuda").half()
    assert fits_kernel(x, weight, None)
    others = [
        (x.repeat(3, 1), weight),
        (x.float(), weight.float()),
        (x[:, :32], weight),
        (x, laid_out(weight, "offset")),
    ]
    assert not any(fits_kernel(*operands, None) for operands in others)

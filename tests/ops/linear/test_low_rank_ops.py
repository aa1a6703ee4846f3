"""LoRA's kernels for many rows, against the specification in fp64."""

import pytest
import torch

from fastpatch.ops.dropout.masks import levels_of, new_seed
from fastpatch.ops.linear import adapters
from fastpatch.ops.linear.adapters import filled
from fastpatch.ops.linear.projections import Lora, Settings, gradients, products, projections
from support import HALVES, assert_rounded, laid_out, launched_kernels

pytestmark = pytest.mark.tensor_cores


def both_ways(x, weights, downs, ups, seed, settings, incoming, needs_input=True):
    hidden, matrices = adapters.project_down(x, *filled(downs), *filled(ups), seed, *settings.lora.settings)
    none = [None] * len(weights)
    results = adapters.add_updates(*filled(products(x, weights, none)), hidden, matrices)
    grads = gradients(incoming, x, weights * needs_input, none, none, (hidden, matrices, seed), settings)
    return [*results, *(grad for grad in grads if grad is not None)]


def case(device, dtype, rows, depth, widths, rank, rate, adapter_dtype=torch.float32):
    def noise(*shape, dtype=dtype):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)

    x, weights = noise(*rows, depth) * depth**0.5, [noise(width, depth) / 4 for width in widths]
    downs = [noise(rank, depth, dtype=adapter_dtype) for _ in widths]
    ups = [noise(width, rank, dtype=adapter_dtype) for width in widths]
    lora = Lora(rank, adapter_dtype, 1.5, levels_of(rate), tuple(range(2, 2 + len(widths))))
    incoming = [noise(*rows, width) * width**0.5 for width in widths]
    return x, weights, downs, ups, new_seed(x.device) if rate else None, Settings(dtype, dtype, lora), incoming


def exact_of(x, weights, downs, ups, seed, settings, incoming):
    x, *adapted = leaves = [each.double().requires_grad_() for each in (x, *downs, *ups)]
    wide = settings._replace(dtype=torch.float64, result_dtype=torch.float64)
    results = projections(x, weights, [None] * len(weights), adapted[: len(ups)], adapted[len(ups) :], seed, wide)
    return [*results, *torch.autograd.grad(results, leaves, [grad.double() for grad in incoming])]


@pytest.mark.filterwarnings("ignore:fastpatch is using PyTorch")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "depth", "widths", "rank", "rate"),
    [((3, 11), 72, (40, 8, 264), 16, 0.1), ((1,), 64, (64,), 8, 0.0), ((2, 35), 136, (48, 48), 20, 0.5),
     ((17,), 36, (20,), 3, 0.1), pytest.param((1, 2100), 1160, (520, 1032, 128), 64, 0.05, marks=pytest.mark.gpu)],
)  # fmt: skip
def test_results_and_gradients(device, dtype, rows, depth, widths, rank, rate):
    operands = case(device, dtype, rows, depth, widths, rank, rate, dtype if rank == 8 else torch.float32)
    for ours, exact in zip(both_ways(*operands), exact_of(*operands), strict=True):
        assert_rounded(ours, exact.detach(), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["offset", "padded rows", "transposed"])
def test_layouts_give_the_same_bits_on_the_kernels(layout):
    x, weights, downs, ups, seed, settings, incoming = case("cuda", torch.bfloat16, (2, 40), 128, (64, 96), 16, 0.1)
    with launched_kernels() as names:
        expected = both_ways(x, weights, downs, ups, seed, settings, incoming, needs_input=False)[2:]
    assert {"pack_adapters", "project_to_rank", "expand_from_rank", "adapter_gradients"} <= set(names)
    (x,), downs, ups, incoming = ([laid_out(t, layout) for t in group] for group in ([x], downs, ups, incoming))
    found = both_ways(x, weights, downs, ups, seed, settings, incoming, needs_input=False)[2:]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)

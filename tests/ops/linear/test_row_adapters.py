"""LoRA with an adapter for each row, against fp64."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.dropout.masks import factors, levels_of
from fastpatch.ops.linear.row_adapters import Adaptation, AdaptedLayer, RowAdapter, adapt
from support import assert_rounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def layer_for(x, outputs, ranks, dtype, seed=None):
    def weight(*shape):
        return (torch.randn(shape) / shape[1] ** 0.5).to(x.device, dtype)

    adapters = tuple(
        RowAdapter(weight(rank, x.shape[1]), weight(outputs, rank), seed, levels_of(0.25), number, 0.5 * number)
        for number, rank in enumerate(ranks, 1)
    )
    product = torch.randn(len(x), outputs).to(x)
    return AdaptedLayer(product, adapters, torch.full_like(product, torch.nan))


def exact(x, choices, layer):
    y = layer.product.double()
    for down, up, seed, levels, number, scale in layer.adapters:
        kept = x.double() * (factors(seed, number, levels, x.shape) if seed else 1)
        rows = slice(None) if choices is None else choices == number
        y[rows] += (kept @ down.double().T @ up.double().T * scale)[rows]
    return y


@pytest.mark.parametrize(("dtype", "adapters"), [(BF16, FP32), (FP16, FP16), (BF16, BF16), (FP32, FP32)])
@pytest.mark.parametrize(
    ("rows", "inputs", "widths", "ranks"),
    [(1, 8, [5], [1]), (21, 2056, [200, 72, 129], [16, 3, 40]), (8, 10248, [64, 64], [8, 20])],
)
def test_each_row_gets_its_own_adapter(device, dtype, adapters, rows, inputs, widths, ranks):
    x = torch.randn(rows, inputs).to(device, dtype)
    choices = torch.arange(1, rows + 1, device=device) % (len(ranks) + 1)
    layers = [layer_for(x, width, ranks, adapters) for width in widths]
    Adaptation(x, choices, layers).run()
    for layer in layers:
        assert_rounded(layer.out, exact(x, choices, layer), roundings=4 if dtype is FP32 else 1)
        assert torch.equal(layer.out[choices == 0], layer.product[choices == 0])


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_gate_and_a_residual(device, dtype):
    x = torch.randn(19, 136).to(device, dtype)
    gate, up = (layer_for(x, 100, [16], FP32) for _ in range(2))
    Adaptation(x, None, [gate, up._replace(out=gate.out)], gate=SILU).run()
    assert_rounded(gate.out, F.silu(exact(x, None, gate)) * exact(x, None, up), roundings=4)
    Adaptation(x, None, [up], residual=gate.product).run()
    assert_rounded(up.out, exact(x, None, up) + gate.product)


@pytest.mark.parametrize("seed", [0, 2**40 + 7])
def test_dropout_follows_the_seed_and_is_off_at_zero(device, seed):
    x = torch.randn(11, 2104).to(device, BF16)
    layer = layer_for(x, 48, [8], FP32, torch.tensor([seed], device=device))
    assert_rounded(adapt(layer.product, x, None, *layer.adapters[0]), exact(x, None, layer), roundings=1)


def test_nan_stays_in_its_own_rows(device):
    x, choices = torch.randn(8, 64, device=device), torch.tensor([1, 2, 0, 1, 2, 0, 1, 1], device=device)
    layer = layer_for(x, 32, [4, 4], FP32)
    x[0], layer.adapters[1].up[:] = torch.nan, torch.nan
    Adaptation(x, choices, [layer]).run()
    assert layer.out.isnan().any(1).tolist() == [True, True, False, False, True, False, False, False]

"""The norms with an add or a gate, against fp64. On a GPU, with enough rows that each thread takes several."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation import activations
from fastpatch.ops.norm import variants as norm
from fastpatch.ops.norm.norm_kernel import ADD_BEFORE, GATE_AFTER, GATE_BEFORE, OF_SUM, UNROUNDED
from support import assert_rounded, doubled, norm_with_add, with_gradients

RECIPE = norm.Recipe(1e-6, 0.0, UNROUNDED)
CENTERED = RECIPE._replace(center=True)


def rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def layer_norm(x, weight):
    return F.layer_norm(x, x.shape[-1:], weight, weight.flip(0), 1e-6)


def gated(fusion, activation):
    return lambda x, gate, weight: norm.gated_normalize(x, gate, weight, x.dtype, RECIPE, fusion, activation)


FUSIONS = {
    "silu before": (gated(GATE_BEFORE, activations.SILU), lambda x, gate, w: rms(x * F.silu(gate), w)),
    "silu after": (gated(GATE_AFTER, activations.SILU), lambda x, gate, w: rms(x, w) * F.silu(gate)),
    "sigmoid after": (gated(GATE_AFTER, activations.SIGMOID), lambda x, gate, w: rms(x, w) * gate.sigmoid()),
    "add before": (
        lambda *tensors: torch.stack(norm_with_add(ADD_BEFORE, *tensors, RECIPE)),
        lambda x, residual, w: torch.stack([rms(x + residual, w), x + residual]),
    ),
    "add before a layer norm": (
        lambda x, residual, w: torch.stack(norm_with_add(ADD_BEFORE, x, residual, w, CENTERED, w.flip(0))),
        lambda x, residual, w: torch.stack([layer_norm(x + residual, w), x + residual]),
    ),
    "layer norm of a sum": (
        lambda x, residual, w: norm_with_add(OF_SUM, x, residual, w, CENTERED, w.flip(0)),
        lambda x, residual, w: layer_norm(x + residual, w),
    ),
}


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("dtypes", [(torch.bfloat16,) * 2, (torch.float32,) * 2, (torch.float16, torch.float32)])
@pytest.mark.parametrize(
    ("rows", "width"), [(20001, 128), (5001, 776), (33, 768), (9, 1001), (1501, 4096), (701, 5120), (401, 16384)]
)
def test_values_and_gradients_of_strided_rows(device, rows, width, dtypes, fusion):
    rows = rows if device == "cuda" else 5
    # In 32nds, so that their sum needs no rounding.
    x, other = (torch.randn(rows, 2 * width, device=device).clamp(-3, 3) * 32).round().div(32).to(dtypes[0]).chunk(2, 1)
    tensors = [x, other, torch.randn(width, device=device, dtype=dtypes[1])]
    ours, exact = FUSIONS[fusion]
    incoming = torch.randn_like(ours(*tensors))
    results = with_gradients(ours, tensors, incoming), with_gradients(exact, doubled(tensors), incoming)
    for result, expected in zip(*results, strict=True):
        assert_rounded(result, expected, dtypes[0], roundings=3)

import math

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.activation.activations import GELU, GELU_TANH
from fastpatch.ops.linear.experts import Gate, Products, expert_linear
from support import assert_rounded, launched_kernels

pytestmark = pytest.mark.tensor_cores
# rows, slots, experts, inputs, outputs
SIZES = [(1, 8, 16, 768, 64), (1, 2, 3, 2888, 48), (3, 1, 4, 8, 16), (16, 16, 5, 136, 112), (7, 10, 40, 264, 80)]
LARGE = [(1, 4, 6, 2880, 5760), (2, 8, 12, 768, 2560), (16, 2, 8, 1024, 7168), (1, 40, 50, 512, 512)]
LARGE += [(64, 4, 70, 776, 272)]
sizes = pytest.mark.parametrize("size", [*SIZES, *(pytest.param(size, marks=pytest.mark.gpu) for size in LARGE)])
layouts = pytest.mark.parametrize("transposed", [False, True])


def case(device, size, transposed, dtype, repeats=False):
    """A launch with a poisoned output, and its product in fp64."""
    rows, slots, experts, inputs, outputs = size
    if size in LARGE and device == "cpu":
        pytest.skip("for the kernel's launch shapes")
    x = torch.randn(rows if repeats else rows * slots, inputs, device=device).to(dtype)
    weight = (torch.randn(experts, outputs, inputs, device=device) / inputs**0.5).to(dtype)
    bias = torch.randn(experts, outputs, device=device).to(dtype) if transposed or slots == 2 else None
    index = torch.randint(experts, (rows, slots), device=device)
    each = zip(index.flatten().tolist(), x.repeat_interleave(slots if repeats else 1, 0).double(), strict=True)
    exact = torch.stack([weight[e].double() @ row + (0 if bias is None else bias[e]) for e, row in each])
    weight = weight.mT.contiguous() if transposed else weight
    return Products(x, index, weight, bias, None, transposed, poisoned(exact, dtype)), exact


def poisoned(like, dtype):
    return torch.full(like.shape, math.nan, dtype=dtype, device=like.device)


def clamped(gate, up):
    gate = gate.clamp(max=0.5)
    return gate * (1.7 * gate).sigmoid() * (up.clamp(-0.25, 1) + 1)


@sizes
@layouts
@pytest.mark.parametrize(
    ("gate", "formula", "dtype"),
    [
        (Gate(), lambda gate, up: F.silu(gate) * up, torch.bfloat16),
        (Gate(True, sharpness=1.7, limit=0.5, low=-0.25, high=1.0, offset=1.0), clamped, torch.bfloat16),
        (Gate(True, GELU), lambda gate, up: F.gelu(gate) * up, torch.half),
        (
            Gate(False, GELU_TANH, activated_limit=0.5),
            lambda g, up: F.gelu(g, approximate="tanh").clamp(max=0.5) * up,
            torch.half,
        ),
    ],
)
def test_a_gate(device, size, transposed, gate, formula, dtype):
    launch, exact = case(device, size, transposed, dtype, repeats=True)
    launch.gate, launch.gated, launch.upcoming = gate, poisoned(exact.chunk(2, 1)[0], dtype), launch.weight
    launch.run()
    assert_rounded(launch.out, exact)
    sides = (exact[:, ::2], exact[:, 1::2]) if gate.interleaved else exact.chunk(2, 1)
    assert_rounded(launch.gated, formula(*sides))


@sizes
@layouts
@pytest.mark.parametrize(("dtype", "wide"), [(torch.half, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_a_weighted_sum(device, size, transposed, dtype, wide):
    launch, exact = case(device, size, transposed, dtype)
    launch.weights = torch.rand(size[:2], device=device).to(wide)
    summed = (exact.unflatten(0, size[:2]) * launch.weights[..., None]).sum(1)
    launch.out, launch.total = poisoned(summed, dtype), poisoned(summed, dtype)
    launch.residual = torch.randn_like(launch.out)
    launch.run()
    assert_rounded(launch.out, summed)
    assert torch.equal(launch.total, launch.out + launch.residual)


@layouts
def test_an_index_out_of_range_reads_nothing(device, transposed):
    launch, exact = case(device, (2, 4, 3, 64, 24), transposed, torch.bfloat16)
    launch.index[0] = torch.tensor([3, -1, 2**32, -(2**40)])
    launch.run()
    assert not launch.out[:4].any()
    assert_rounded(launch.out[4:], exact[4:])


@pytest.mark.gpu
def test_experts_past_two_billion_weights():
    weight = torch.empty(130, 4096, 4096, dtype=torch.half, device="cuda")
    x, index = torch.randn(1, 4096, device="cuda").half(), torch.tensor([[129]], device="cuda")
    weight[129].normal_(std=0.02)
    for transposed in False, True:
        with launched_kernels() as names:
            out = expert_linear(x, index, weight, None, None, transposed)
        assert names == ["experts"]
        assert_rounded(out, x.double() @ (weight[129] if transposed else weight[129].T).double())

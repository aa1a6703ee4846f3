import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.pointwise.chain import chain
from support import FLOATS, LAYOUTS, assert_rounded, laid_out, launched_kernels


def noise(device, dtype, *shape):
    return (torch.randn(shape, device=device) + 0.5).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [8, 72, 1536, 2056, 8192])
def test_a_gated_residual_and_a_conditioned_norm(device, dtype, width):
    x, residual = noise(device, dtype, 2, 2, 7, width)
    gate, scale, shift = noise(device, torch.float32, 2, 1, 3 * width).chunk(3, -1)
    steps = "multiply add keep layer_norm scale add"
    out, total = chain(x, gate, residual, scale, shift, None, None, steps, 1e-6, dtype, dtype)
    assert_rounded(total, residual.double() + gate.double() * x.double())
    assert_rounded(out, F.layer_norm(total.double(), (width,), eps=1e-6) * (1 + scale.double()) + shift)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("step", ["rotate", "rotate_pairs"])
def test_a_norm_over_all_heads_and_a_rotation_of_each(device, layout, step):
    x, weight = laid_out(noise(device, torch.bfloat16, 2, 3, 5, 48), layout), noise(device, torch.bfloat16, 48)
    cos, sin = noise(device, torch.float32, 2, 5, 16)
    (out,) = chain(x, weight, cos, sin, None, None, None, f"rms_norm multiply {step}", 1e-6, torch.float32, None)
    if step == "rotate_pairs":
        cos, sin = cos[:, ::2].repeat_interleave(2, -1), sin[:, 1::2].repeat_interleave(2, -1)
    heads = F.rms_norm(x.double(), (48,), weight.double(), 1e-6).unflatten(-1, (3, 16))
    turned = torch.stack((-heads[..., 1::2], heads[..., ::2]), -1).flatten(-2)
    assert_rounded(out, (heads * cos[:, None] + turned * sin[:, None]).flatten(-2))
    assert out.stride() == (x * 2).stride()


@pytest.mark.gpu
def test_more_than_2_to_the_31_values():
    x = torch.ones(1, 2**11, dtype=torch.bfloat16, device="cuda").expand(2**20 + 1, -1)
    with launched_kernels() as kernels:
        (out,) = chain(x, x[0], *[None] * 5, "add", 0.0, x.dtype, None)
    assert kernels == ["chain"]
    assert out.aminmax() == (2, 2)

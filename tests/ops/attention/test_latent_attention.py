"""Attention on a latent cache, against fp64."""

import pytest
import torch

from fastpatch.ops.attention.latent import latent_attention
from support import HALVES, assert_rounded, launched_kernels

pytestmark = pytest.mark.tensor_cores


def operands(device, dtype, batch, heads, keys, latent=512, rotary=64):
    """The queries' parts are views, as a step has them."""
    q = torch.randn(heads, batch, 1, latent + rotary).to(device, dtype).permute(1, 2, 0, 3)
    return *q.split([latent, rotary], 3), *(torch.randn(batch, 1, keys, x).to(device, dtype) for x in (latent, rotary))


def exact(tensors, mask, scale):
    q_latent, q_rotary, latents, rotary_keys = (x.double() for x in tensors)
    q, k = torch.cat([q_latent, q_rotary], 3), torch.cat([latents, rotary_keys], 3)
    mask = None if mask is None else mask[:, None, None]
    return torch.nn.functional.scaled_dot_product_attention(q, k, latents, mask, scale=scale)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 16, 4100), (3, 4, 45, 32, 16), (2, 20, 700, 256, 32), (70, 40, 300, 144, 48), (1, 3, 20000, 64, 16)]
)
def test_it_is_within_a_few_roundings(device, dtype, is_masked, sizes):
    tensors, (batch, _, keys) = operands(device, dtype, *sizes), sizes[:3]
    places = torch.arange(keys, device=device)
    mask = (torch.rand(batch, keys, device=device) < 0.8) & (places >= keys // 4) & (places < keys // 1.5)
    arguments = mask if is_masked else None, 3 * (tensors[0].shape[3] + tensors[1].shape[3]) ** -0.5
    assert_rounded(latent_attention(*tensors, *arguments), exact(tensors, *arguments))


def test_hidden_keys_may_hold_anything_and_a_row_that_sees_none_gives_zeros(device):
    tensors = operands(device, torch.bfloat16, 2, 16, 200)
    mask = torch.arange(200, device=device) < torch.tensor([[70], [0]], device=device)
    expected = exact(tensors, mask, 0.1)[:1]
    for keys in tensors[2:]:
        keys.masked_fill_(~mask[:, None, :, None], torch.nan)
    result = latent_attention(*tensors, mask, 0.1)
    assert_rounded(result[:1], expected)
    assert not result[1].any()


@pytest.mark.gpu
def test_it_runs_on_our_kernels_and_repeats_its_bits():
    tensors = operands("cuda", torch.bfloat16, 2, 16, 3000)
    with launched_kernels() as names:
        result = latent_attention(*tensors, None, 0.1)
    assert names == ["latent_attention", "latent_combine"]
    assert torch.equal(result, latent_attention(*tensors, None, 0.1))

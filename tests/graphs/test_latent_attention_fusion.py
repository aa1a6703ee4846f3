"""A step attends to a latent cache as it is stored, and any look-alike still expands it."""

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused

from calls import assert_same, forced, generate, pair, prompts, recorded_steps
from fastpatch import patch_report
from fastpatch.ops.attention.decode import decode_attention
from support import assert_as_accurate, tiny

DENSE = {"first_k_dense_replace": 3, "num_hidden_layers": 3}  # A router's ties would drown the error.


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("value_size", [32, 48])
@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3"])
def test_a_step_never_expands_its_cache(device, model_type, value_size, rows):
    settings = DENSE | {"v_head_dim": value_size}
    models = *pair(device, model_type, torch.bfloat16, **settings), tiny(model_type, device, torch.float32, **settings)
    tokens = generate(models[2], new=12, rows=rows)
    assert_as_accurate(*(forced(model, tokens, **prompts(model, rows)) for model in models), torch.bfloat16)
    assert patch_report(models[0]).replayed, patch_report(models[0]).replay_reason
    (launched,) = recorded_steps(models[0])[0].precedent.launches
    assert "latent_attention" in launched and "side_by_side" not in launched


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_beams_in_fp32_get_stocks_logits(device, attention):
    ours, stock = pair(device, "deepseek_v3", attn_implementation=attention, v_head_dim=48, **DENSE)
    assert_same(ours, stock, num_beams=2)


def copied(own, shared):
    keys = own.new_empty(*own.shape[:3], 48)
    keys[..., :32].copy_(own), keys[..., 32:].copy_(shared)
    return keys


def copied_backwards(own, shared):
    keys = own.new_empty(*own.shape[:3], 48)
    keys[..., 32:], keys[..., :32] = shared, own
    return keys


# From the two halves of each head's expansion and the shared rotary keys, to the keys and the values.
FORMS = {
    "copied": lambda own, v, shared: (copied(own, shared), v),
    "copied backwards": lambda own, v, shared: (copied_backwards(own, shared), v),
    "halves swapped": lambda own, v, shared: (copied(v, shared), own),
    "rotary part first": lambda own, v, shared: (torch.cat([shared, own], -1), v),
    "scaled values": lambda own, v, shared: (copied(own, shared), v * 2),
    "a rotary part for each head": lambda own, v, shared: (copied(own, shared * own[..., :16]), v),
    "changed keys": lambda own, v, shared: (copied(own, shared).mul_(2), v),
    "a change after the copies": lambda own, v, shared: (copied(own, shared), v, shared[:, 0].neg_())[:2],
}


@pytest.mark.parametrize("name", FORMS)
@torch.no_grad()
def test_look_alikes(device, name):
    shapes = (2, 3, 1, 48), (2, 1, 40, 64), (2, 1, 40, 16), (3 * 64, 64)
    q, latents, rotary_keys, weight = (torch.randn(shape).to(device, torch.half) / 2 for shape in shapes)
    weight, mask, copy = weight / 4, torch.rand(2, 1, 1, 40, device=device) < 0.7, rotary_keys.clone()

    def step(rotary_keys):
        own, v = F.linear(latents, weight).view(2, 40, 3, 64).transpose(1, 2).chunk(2, -1)
        keys, values = FORMS[name](own, v, rotary_keys.expand(-1, 3, -1, -1))
        return F.scaled_dot_product_attention(q, keys, values, mask)

    with fused(device, [weight]) as launched:
        result = step(copy)
    torch.testing.assert_close(result, step(rotary_keys), atol=2e-3, rtol=4e-3)
    assert (launched == ["bmm", "latent_attention", "bmm"]) == ("latent_attention" in launched) == (name == "copied")


@torch.no_grad()
def test_a_call_of_our_decode_attention_is_absorbed_too(device):
    shapes = (2, 3, 1, 48), (2, 1, 40, 64), (2, 1, 40, 16), (3 * 80, 64)
    q, latents, rotary_keys, weight = (torch.randn(shape).to(device, torch.half) / 3 for shape in shapes)
    key_mask = torch.rand(2, 40, device=device) < 0.7

    def step():
        own, v = F.linear(latents, weight).view(2, 40, 3, 80).transpose(1, 2).split([32, 48], -1)
        return decode_attention(q, copied(own, rotary_keys.expand(-1, 3, -1, -1)), v, key_mask, None, None, 0.2, 0.0)

    with fused(device, [weight]) as launched:
        result = step()
    torch.testing.assert_close(result, step(), atol=2e-3, rtol=4e-3)
    assert launched == ["bmm", "latent_attention", "bmm"]

"""A layer is packed if its operators treat each token alone, and never otherwise, whatever sizes it was traced at."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch import patch_model, patch_report
from pass_cases import packed_calls, pair, ragged
from tape import as_torchs


def changes_a_view(x):
    y = x * 2
    y.transpose(1, 2).reshape(-1).add_(1)
    return y


def changes_the_first_token(x):
    y = x * 2
    y[:, 0] = 0
    return y


ALONE = {
    "features": lambda x: x.softmax(-1) + x.mean(2, keepdim=True) * x.cumsum(dim=-1).tanh(),
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "pairs": lambda x: torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2),
    "rows": lambda x: x.view(-1, x.shape[-1]).softmax(1).view(x.shape),
    "transposed": lambda x: x.transpose(0, 1).sigmoid().transpose(0, 1).contiguous(),
    "in place": lambda x: (x * 2).add_(x).relu_(),
    "a branch on the length": lambda x: x.tanh() if x.shape[1] > 100 else x.sigmoid(),
    "a branch on the batch": lambda x: x.tanh() if x.shape[0] == 1 else x.sigmoid(),
    "a branch on all tokens": lambda x: x.tanh() if x.shape[0] * x.shape[1] < 90 else x.sigmoid(),
}
MIXING = {
    "along the length": lambda x: x.cumsum(1),
    "along the batch": lambda x: x - x.mean(0, keepdim=True),
    "over all": lambda x: x / x.abs().max(),
    "along rows": lambda x: x.view(-1, x.shape[-1]).softmax(0).view(x.shape),
    "after a transpose": lambda x: x.transpose(1, 2).softmax(-1).transpose(1, 2),
    "a reshape for a transpose": lambda x: x.view(x.shape[0], -1, x.shape[1]).transpose(1, 2),
    "rows in another order": lambda x: x.transpose(0, 1).reshape(x.shape),
    "the first token": lambda x: x + x[:, :1],
    "the first row": lambda x: x + x[0],
    "a shift": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "a roll": lambda x: x.roll(1, 1),
    "a scale by the length": lambda x: x / x.shape[1],
    "positions": lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None].sin(),
    "a slice by the length": lambda x: x + x[..., : x.shape[1]].mean(-1, keepdim=True),
    "a norm over tokens": lambda x: F.layer_norm(x, x.shape[1:]),
    "pairs of tokens": lambda x: (x @ x.mT).softmax(-1) @ x,
    "a change of a view": changes_a_view,
    "a change of one token": changes_the_first_token,
}


def packed_layers(device, function):
    """Its first call is as long as the activation is wide, so that sizes alone cannot tell the axes apart."""
    methods = {"forward": as_torchs(lambda self, x: self.function(x)), "function": staticmethod(as_torchs(function))}
    stock = pair(device, "llama")[1]
    ours = pair(device, "llama")[1]
    for layer in (*ours.layers, *stock.layers):
        layer.mlp.act_fn = type("Step", (torch.nn.Module,), methods | {"__module__": "torch.stand_in"})()
    patch_model(ours, skip_padding=True)
    for lengths in (192, 3, 40), (24, 7, 1, 12), (5, 40), (192, 3, 40):
        real = (inputs := ragged(device, lengths))["attention_mask"].bool()
        with torch.no_grad():
            torch.testing.assert_close(ours(**inputs)[0][real], stock(**inputs)[0][real], atol=1e-3, rtol=1e-3)
    return packed_calls(ours), patch_report(ours).programs.padded


@pytest.mark.parametrize("name", ALONE)
def test_steps_that_treat_tokens_alone_are_packed(device, name):
    assert packed_layers(device, ALONE[name]) == (8, {})


@pytest.mark.parametrize("name", MIXING)
def test_steps_that_mix_tokens_are_not(device, name):
    packed, reasons = packed_layers(device, MIXING[name])
    assert not packed and sum(reasons.values()) == 2
    assert all("may mix tokens" in reason or "computes with a length" in reason for reason in reasons)

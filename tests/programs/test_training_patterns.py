"""Biases, dropout, residual adds, norms and casts share launches in training, and every gradient stays stock's."""

import copy
import re

import pytest
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

import half_products
from fastpatch import patch_model
from fastpatch.patching.programs.entry import histories
from pass_cases import pair, text, with_seeded_masks
from steps import assert_gradients_as_accurate
from support import assert_as_accurate, launched_kernels

pytestmark = pytest.mark.usefixtures("replay_on_cpu")
_OF_INTEREST = r"(?:\b|fused_)(residual_[a-z_]+?|hidden_units|gated_activation|norm|dropout|gelu|relu|add|to|float)_*\("


def calls_in(model):
    """Those of interest in the program of the last layer, in order."""
    layer = [module for module in model.modules() if module in histories][-1]
    ((program,),) = histories[layer].states[0].kind.programs.values()
    return " ".join(re.findall(_OF_INTEREST, str(program).partition("\nreturn")[0]))


def with_gradients(model, run, autocast=None):
    torch.manual_seed(1)
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=bool(autocast)):
        out = run(model)
    (out.float() * torch.arange(out.numel(), device=out.device).view(out.shape).sin()).sum().backward()
    return out, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@half_products.through_fp32()
def assert_trains_like(stock, run, autocast, calls):
    ours, exact = patch_model(copy.deepcopy(stock), cuda_graphs=False), copy.deepcopy(stock).float()
    found = [with_gradients(model, run, autocast) for model in (ours, with_seeded_masks(stock))]
    found.append(with_gradients(with_seeded_masks(exact), run))
    assert calls_in(ours) == calls
    assert_as_accurate(*[out for out, _ in found], torch.bfloat16)
    assert_gradients_as_accurate(*[grads for _, grads in found], torch.bfloat16)
    return ours


def trainable(device, model_type, **overrides):
    """Attention drops nothing, as its masks depend on the kernel. Biases are large enough to be missed."""
    model = pair(device, model_type, **overrides)[1].train()
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0 if name.endswith("self.dropout") or ".layer" not in name else 0.2
        elif type(getattr(module, "dropout", None)) is float:
            module.dropout = 0.0
        elif isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.normal_(module.bias, std=0.3)
    return model


@pytest.mark.parametrize("autocast", [torch.bfloat16, None])
def test_bert(device, autocast):
    stock, inputs = trainable(device, "bert").to(torch.float32 if autocast else torch.bfloat16), text(device)
    calls = f"residual_norm{'_and_cast' * bool(autocast)} hidden_units residual_norm"
    assert_trains_like(stock, lambda model: model(**inputs)[0], autocast, calls)


def test_flan_t5s_encoder(device, monkeypatch):
    monkeypatch.setattr("fastpatch.patching.t5.attention._trains_on_kernel", lambda _: True)
    stock, inputs = trainable(device, "mt5").encoder, text(device)
    assert_trains_like(stock, lambda x: x(**inputs)[0], torch.bfloat16, "norm residual_norm hidden_units residual_add")


class Layer(GradientCheckpointingLayer):
    def __init__(self, steps, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))
        self.steps, self.norm, self.dropout = steps, nn.LayerNorm(width), nn.Dropout(0.2)

    def forward(self, x):
        return self.steps(self, x)


def widened_gate(layer, x):
    normed = layer.norm(x)
    units = nn.functional.gelu(layer.gate(normed).float()) * layer.up(normed)
    return x + layer.down(layer.dropout(units))


def widened_units_that_are_added_too(layer, x):
    units = nn.functional.gelu(layer.gate(x).float())
    return layer.down(units) + units


def a_gate_that_is_read_twice(layer, x):
    gate = layer.gate(x)
    return layer.dropout(nn.functional.gelu(gate)) * gate


def an_update_that_is_read_twice(layer, x):
    update = layer.gate(x)
    return layer.norm(x + layer.dropout(update)) * update


def a_broadcast_residual(layer, x):
    return layer.norm(x[:1] + layer.gate(x))


def a_relu(layer, x):
    return layer.down(torch.relu(layer.gate(x))) + x


@pytest.mark.parametrize(
    ("steps", "width", "calls"),
    [
        (widened_gate, 64, "norm hidden_units residual_add"),
        (widened_gate, 68, "norm float gated_activation dropout add"),
        (widened_units_that_are_added_too, 64, "float gated_activation residual_add"),
        (a_gate_that_is_read_twice, 64, "hidden_units"),
        (an_update_that_is_read_twice, 64, "residual_norm"),
        (a_broadcast_residual, 64, "add norm"),
        (a_relu, 64, "gated_activation residual_add"),
    ],
)
def test_other_layers(device, steps, width, calls):
    x = torch.randn(3, 24, width, device=device)
    stock = nn.Sequential(Layer(steps, width)).to(device)
    assert_trains_like(stock, lambda model: model(x), torch.bfloat16, calls)


@pytest.mark.gpu
def test_the_kernels_of_a_bert_layer():
    model, inputs = patch_model(trainable("cuda", "bert"), cuda_graphs=False), text("cuda")
    with_gradients(model, lambda model: model(**inputs)[0], torch.bfloat16)
    with launched_kernels() as names:
        with_gradients(model, lambda model: model(**inputs)[0], torch.bfloat16)
    assert [names.count(name) for name in ("residual", "hidden_units", "dropout")] == [4, 4, 0]

"""A gated MLP whose product is made again in the backward pass."""

import copy

import pytest
import torch

from fastpatch import patch_model
from fastpatch.ops.linear.gated_projection import _GatedProjection
from steps import assert_as_accurate_a_step, assert_same_step
from support import tiny


@pytest.fixture(autouse=True)
def recomputed(monkeypatch, replay_on_cpu):
    calls, real = [], _GatedProjection.backward
    monkeypatch.setattr(_GatedProjection, "backward", staticmethod(lambda *args: calls.append(1) or real(*args)))
    return calls


def pair(model_type, device, dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **overrides).train()
    return patch_model(copy.deepcopy(stock), kinds="mlp"), stock


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {"mlp_bias": True}), ("phi3", {}), ("gemma2", {})])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_gradient(device, recomputed, model_type, overrides, reentrant):
    models = pair(model_type, device, **overrides)
    for model in models if reentrant is not None else ():
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*models)
    assert len(recomputed) >= 2


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_half_types(device, recomputed, autocast):
    assert_as_accurate_a_step(*pair("llama", device, torch.float32 if autocast else torch.bfloat16), autocast)
    assert len(recomputed) == 2


def test_the_product_is_not_held(device):
    def held(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
            layer(torch.randn(1, 7, 128, device=device))
        return sizes.count(7 * layer.intermediate_size)

    assert [held(model.model.layers[0].mlp) for model in pair("llama", device)] == [2, 4]


def test_a_hooked_or_frozen_projection_is_called(device, recomputed):
    models, seen = pair("llama", device), []
    for model in models:
        first, second = (layer.mlp.down_proj for layer in model.model.layers)
        first.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
        second.requires_grad_(False)
    assert_same_step(*models)
    assert seen == [torch.Tensor] * 2 and not recomputed

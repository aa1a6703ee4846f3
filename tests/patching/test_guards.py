"""What changes after patching takes effect, and the report says what changed."""

import copy
import pickle
import sys
import types

import pytest
import torch
from torch import nn

from fastpatch import patch_model, patch_report
from support import logits, tiny

pytestmark = pytest.mark.usefixtures("replay_on_cpu")

FLOOR = 1e-6


class Norm(nn.Module):
    """Takes its settings from every kind of place."""

    power = 2

    def __init__(self):
        super().__init__()
        self.weight, self.eps, self._gain = nn.Parameter(torch.randn(64)), 0.0, 1
        self.config, self.extra = types.SimpleNamespace(eps=0.0), {"eps": 0.0}

    def scaled(self, x):
        return x * self.weight * self._gain * getattr(self, "boost", 1) * getattr(self.config, "boost", 1)

    def forward(self, x):
        config = self.config
        eps = FLOOR + self.eps + config.eps + self.extra["eps"]
        return self.scaled(x.float() * (x.float().pow(self.power).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


CHANGES = {
    "a setting": ("eps", lambda norm, _: setattr(norm, "eps", 0.5)),
    "a private setting": ("_gain", lambda norm, _: setattr(norm, "_gain", 2)),
    "a new attribute": ("boost", lambda norm, _: setattr(norm, "boost", 2)),
    "a new buffer": ("boost", lambda norm, _: norm.register_buffer("boost", torch.tensor(2.0))),
    "a config's setting": ("eps", lambda norm, _: setattr(norm.config, "eps", 0.5)),
    "a config's new setting": ("boost", lambda norm, _: setattr(norm.config, "boost", 2)),
    "a dict's item": ("extra", lambda norm, _: norm.extra.update(eps=0.5)),
    "a class attribute": ("power", lambda _, patch: patch.setattr(Norm, "power", 4)),
    "a method": ("scaled", lambda _, patch: patch.setattr(Norm, "scaled", lambda self, x: -x)),
    "an instance's method": ("scaled", lambda norm, _: setattr(norm, "scaled", torch.neg)),
    "a global": ("FLOOR", lambda _, patch: patch.setitem(globals(), "FLOOR", 0.5)),
}


def reasons(model):
    return {entry.reason for entry in patch_report(model).skipped}


@pytest.mark.parametrize(("name", "change"), CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_change_to_whatever_a_norm_read(monkeypatch, duplicate, name, change):
    stock, x = Norm(), torch.randn(5, 64)
    ours, before = duplicate(patch_model(copy.deepcopy(stock))), stock(x)
    assert patch_report(ours).patched
    change(ours, monkeypatch)
    change(stock, monkeypatch)
    assert torch.equal(ours(x), stock(x)) and not torch.allclose(stock(x), before)
    assert reasons(ours) == {f"its {name} changed after patching; call patch_model again"}


def test_a_bias_registered_later_and_a_second_patch(device):
    stock, x = nn.LayerNorm(64, bias=False, device=device), torch.randn(5, 64, device=device)
    ours, bias = patch_model(copy.deepcopy(stock)), nn.Parameter(torch.randn(64, device=device))
    for norm in (ours, stock):
        norm.register_parameter("bias", bias)
    assert torch.equal(ours(x), stock(x))
    torch.testing.assert_close(patch_model(ours)(x), stock(x))
    assert patch_report(ours).patched


def test_new_weights_and_unrelated_attributes_keep_the_patch():
    stock, x = Norm(), torch.randn(5, 64)
    ours = patch_model(copy.deepcopy(stock))
    del ours.weight
    ours.weight = stock.weight = nn.Parameter(torch.randn(64))
    ours.note, ours.config.note, ours.eps = "new", "new", 0.0
    torch.testing.assert_close(ours.train()(x), stock(x))
    assert patch_report(ours).patched


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("model_type", "owner", "name"),
    [
        ("llama", "LlamaRMSNorm", "forward"),
        ("qwen3", "Qwen3RMSNorm", "forward"),
        ("llama", "LlamaMLP", "forward"),
        ("llama", "model.layers.0.mlp.act_fn", "forward"),
        ("gpt2", "transformer.h.0.mlp.act", "forward"),
        ("llama", None, "rotate_half"),
        ("t5", "T5Attention", "compute_bias"),
    ],
)
def test_replaced_code_runs(monkeypatch, device, model_type, owner, name):
    stock = tiny(model_type, device)
    ours, before, source = patch_model(copy.deepcopy(stock)), logits(stock), sys.modules[type(stock).__module__]
    logits(ours)
    stored = pickle.dumps(ours)
    owner = source if owner is None else getattr(source, owner, None) or type(stock.get_submodule(owner))
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert not torch.allclose(logits(stock), before, atol=1e-2)
    assert f"its {name} changed after patching; call patch_model again" in reasons(ours)
    for model in (ours, pickle.loads(stored), patch_model(copy.deepcopy(ours))):
        torch.testing.assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-3)
    monkeypatch.undo()
    assert patch_report(ours) == patch_report(patch_model(stock))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.norm"),
        ("mt5", "encoder.block.0.layer.1.DenseReluDense"),
        ("mt5", "encoder.block.0.layer.1.DenseReluDense.act"),
    ],
)
def test_a_forward_replaced_through_the_type_of_a_patched_module(monkeypatch, model_type, name):
    results = []
    for model in (patch_model(tiny(model_type)), tiny(model_type)):
        cls = type(model.get_submodule(name))
        monkeypatch.setattr(cls, "forward", doubled(cls.forward))
        results.append(logits(model))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_compiled_norm_follows_its_config():
    stock, x = Norm(), torch.randn(5, 64)
    ours = patch_model(copy.deepcopy(stock))
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for eps in (0.0, 0.5):
        ours.config.eps = stock.config.eps = eps
        torch.testing.assert_close(compiled(x), stock(x))

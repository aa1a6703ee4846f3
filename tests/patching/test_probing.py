"""patch_model on awkward models: it does not raise, leaves no trace, and does not repeat itself."""

import collections
import copy
import gc
import sys
import types
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.patching.probing import probe
from support import logits, tiny

pytestmark = pytest.mark.usefixtures("replay_on_cpu")


def kinds(model):
    return collections.Counter(entry.kind for entry in patch_report(model).patched)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "mlp.up_proj", "post_attention_layernorm"])
def test_a_traced_child_stays_as_it_is(name):
    model = tiny("llama")
    layer, expected = model.model.layers[0], logits(model)
    layer.set_submodule(name, torch.jit.trace(layer.get_submodule(name), torch.randn(2, 3, 128)))
    torch.testing.assert_close(logits(patch_model(model)), expected, atol=1e-4, rtol=1e-4)
    assert kinds(model)["attention"] == 2 and kinds(model)["rms_norm"] == 5 - name.endswith("norm")


def test_a_classs_subclass_hook_does_not_run():
    registry = {}

    class Registered(LlamaRMSNorm):
        def __init_subclass__(cls, key):
            registry[key] = cls

    class Norm(Registered, key="mine"):
        pass

    stock, x = Norm(64), torch.randn(5, 64)
    ours = patch_model(copy.deepcopy(stock))
    torch.testing.assert_close(ours(x), stock(x))
    assert kinds(ours) == {"rms_norm": 1} and registry == {"mine": Norm}


class Notes:
    def __init__(self):
        self.seen = []


@pytest.mark.parametrize(
    ("make", "inputs_in"),
    [
        (lambda: collections.defaultdict(list), lambda kept: kept["inputs"]),
        (lambda: {"nested": [[]]}, lambda kept: kept["nested"][0]),
        (lambda: types.SimpleNamespace(seen=collections.deque()), lambda kept: kept.seen),
        (Notes, lambda kept: kept.seen),
    ],
)
def test_a_module_that_keeps_its_inputs_gets_none_of_the_probes(make, inputs_in):
    class KeepingNorm(LlamaRMSNorm):
        def forward(self, hidden_states):
            inputs_in(self.kept).append(hidden_states)
            return super().forward(hidden_states)

    norm, x = KeepingNorm(64), torch.randn(5, 64)
    norm.kept = make()
    patch_model(norm)(x)
    assert [kept is x for kept in inputs_in(norm.kept)] == [True]


def test_more_layers_take_no_more_probes(monkeypatch):
    run, counts = mock.Mock(wraps=probe.run), []
    monkeypatch.setattr(probe, "run", run)
    for depth in (2, 12):
        run.reset_mock()
        assert kinds(patch_model(tiny_models.skeleton("causal", "llama", num_hidden_layers=depth)))["residual"] == depth
        counts.append(run.call_count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "step",
    [
        "rules.norm.normalize",
        "probing.rope_probe.rope",
    ],
)
def test_a_bug_of_ours_is_raised_and_not_reported(monkeypatch, step):
    monkeypatch.setattr(f"fastpatch.patching.{step}", None)
    with pytest.raises(TypeError, match="not callable"):
        patch_model(tiny("llama"))


def test_a_debuggers_trace_function_is_put_back():
    def tracer(*_):
        return None

    mlp, outer = LlamaMLP(tiny("llama").config), sys.gettrace()
    sys.settrace(tracer)
    try:
        assert kinds(patch_model(mlp)) == {"mlp": 1} and sys.gettrace() is tracer
    finally:
        sys.settrace(outer)


def test_a_garbage_collectors_callback_is_not_taken_for_the_models_code():
    starts, thresholds = [], gc.get_threshold()

    def callback(phase, info):
        if phase == "start":
            starts.append(info)

    model, expected = tiny("llama"), patch_report(patch_model(tiny("llama")))
    gc.callbacks.append(callback)
    gc.set_threshold(10, 10**9)
    try:
        patch_model(model)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert starts and patch_report(model) == expected

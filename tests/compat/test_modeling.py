"""When an internal of transformers is gone, the feature that needs it stands down and the model still runs."""

import copy

import pytest
import torch

import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.compat import modeling
from support import logits, tiny

pytestmark = pytest.mark.usefixtures("replay_on_cpu")


@pytest.fixture
def remove(monkeypatch):
    """Hides an internal from fastpatch alone: transformers' own code still needs it."""
    find = modeling._find
    return lambda name: monkeypatch.setattr(modeling, "_find", lambda x: find(x + "_gone" if x.endswith(name) else x))


def patched_like_stock(model_type):
    stock = tiny(model_type)
    ours = patch_model(copy.deepcopy(stock))
    torch.testing.assert_close(logits(ours, padded=True)[:, 5:], logits(stock, True)[:, 5:], atol=2e-4, rtol=2e-4)
    return patch_report(ours)


@pytest.mark.parametrize("name", ["sdpa_attention_forward", "get_interface", "DynamicLayer"])
def test_t5s_attention(remove, name):
    remove(name)
    report = patched_like_stock("t5")
    attentions = [entry for entry in (*report.patched, *report.skipped) if entry.kind == "attention"]
    assert {entry.kind for entry in report.patched} >= {"rms_norm", "residual"}
    assert [entry.reason.endswith(name) and "T5" not in entry.reason for entry in attentions] == [True] * 6


def test_rope_needs_no_attention_function_but_sparse_attention_does(remove):
    remove("sdpa_attention_forward")
    assert not patched_like_stock("llama").skipped
    with pytest.raises(ValueError, match="this version of transformers has no sdpa_attention_forward"):
        patch_model(tiny("llama"), sparse_attention=True)


def test_an_output_recorder_that_cannot_be_read_counts_as_recording(remove):
    model = patch_model(tiny("llama"))
    expected = model(**tiny_models.inputs(model), output_hidden_states=True).hidden_states
    (recorder,) = model.model.layers[0]._forward_hooks.values()
    assert modeling.is_idle(recorder)
    remove("_active_collector")
    assert not modeling.is_idle(recorder)
    torch.testing.assert_close(model(**tiny_models.inputs(model), output_hidden_states=True).hidden_states, expected)

"""Pickles that release 0.2.0 wrote, by running pickles/write.py under transformers 5.17, still open whole."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import fastpatch
from fastpatch import patch_model, patch_report, unpatch_model


def opened(name):
    return pickle.loads((Path(__file__).parent / "pickles" / f"{name}.pickle").read_bytes())


def test_settings_a_report_and_a_verification():
    config, report, verification = opened("values")
    assert config == fastpatch.SparseAttentionConfig(min_length=1024)
    assert {entry.kind for entry in report.patched} == {"rms_norm", "attention", "residual", "loss"}
    assert "modules: 13 patched" in str(report)
    assert verification.passed and 0 < verification.patched_error < verification.allowed_error


def test_our_modules():
    x = torch.randn(1, 2, 4, 8)
    new = fastpatch.FastRMSNorm(8, 0.5), fastpatch.FastT5LayerNorm(8, 0.5), fastpatch.FastLayerNorm(8, 0.5)
    for old, module in zip(opened("modules"), (*new, fastpatch.BlockMeanPool(2)), strict=True):
        assert type(old) is type(module) and torch.equal(old(x), module(x))


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, patch_model, unpatch_model])
def test_a_patched_model_opens_as_stock(then):
    model, inputs, logits = opened("t5")
    report = patch_report(model)
    assert not report.patched and "pickled with fastpatch 0.2.0" in report.skipped[0].reason
    model = then(model)
    torch.testing.assert_close(model(**inputs).logits, torch.tensor(logits), atol=1e-4, rtol=1e-4)
    assert model.generate(inputs["input_ids"], min_new_tokens=2, max_new_tokens=2).shape == (1, 3)
    assert bool(patch_report(model).patched) == (then is patch_model)


def test_unpatching_takes_off_all_that_the_old_release_put_on():
    model = unpatch_model(opened("t5")[0])
    assert vars(model).keys().isdisjoint({"generate", "forward", "_replicate_for_data_parallel"})
    assert not model.encoder._forward_pre_hooks and not patch_report(model).skipped

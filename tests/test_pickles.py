"""Pickles that each release wrote, by running pickles/write.py under transformers 5.17, still open whole."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastpatch
from fastpatch import patch_model, patch_report, unpatch_model
from support import tiny

releases = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
models = pytest.mark.parametrize(
    ("release", "name"), [("0.2.0", "t5"), ("0.3.0", "t5"), ("0.3.0", "gpt2"), ("0.3.0", "bert")]
)


def opened(release, name):
    return pickle.loads((Path(__file__).parent / "pickles" / release / f"{name}.pickle").read_bytes())


@releases
def test_settings_a_report_and_a_verification(release):
    config, report, verification = opened(release, "values")
    assert config == fastpatch.SparseAttentionConfig(min_length=1024)
    kinds, count = {"0.2.0": (set(), 13), "0.3.0": ({"mlp"}, 15)}[release]
    assert {entry.kind for entry in report.patched} == {"rms_norm", "attention", "residual", "loss"} | kinds
    assert f"modules: {count} patched" in str(report)
    assert verification.passed and 0 < verification.patched_error < verification.allowed_error


@releases
def test_our_modules(release):
    x = torch.randn(1, 2, 4, 8)
    new = fastpatch.FastRMSNorm(8, 0.5), fastpatch.FastT5LayerNorm(8, 0.5), fastpatch.FastLayerNorm(8, 0.5)
    for old, module in zip(opened(release, "modules"), (*new, fastpatch.BlockMeanPool(2)), strict=True):
        assert type(old) is type(module) and torch.equal(old(x), module(x))


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, patch_model, unpatch_model])
@models
def test_a_patched_model_opens_as_stock(then, release, name):
    model, inputs, logits = opened(release, name)
    report = patch_report(model)
    assert not report.patched and f"pickled with fastpatch {release}" in report.skipped[0].reason
    model = then(model)
    torch.testing.assert_close(model(**inputs).logits, torch.tensor(logits), atol=1e-4, rtol=1e-4)
    if model.can_generate():
        length = 3 if model.config.is_encoder_decoder else 8
        assert model.generate(inputs["input_ids"], min_new_tokens=2, max_new_tokens=2).shape == (1, length)
    assert bool(patch_report(model).patched) == (then is patch_model)


@models
def test_unpatching_takes_off_all_that_the_old_release_put_on(release, name):
    model = unpatch_model(opened(release, name)[0])
    for module in model.modules():
        assert vars(module).keys().isdisjoint({"generate", "forward", "_replicate_for_data_parallel"})
        assert not module._forward_pre_hooks
    assert not patch_report(model).skipped


def names_of_ours_in(stored):
    found = set()

    class Spy(pickle.Unpickler):
        def find_class(self, home, name):
            found.update([(home, name)] * home.startswith("fastpatch"))
            return super().find_class(home, name)

    Spy(io.BytesIO(stored)).load()
    return found


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("t5", {"fused_loss": True}), ("t5", {"cuda_graphs": False}), ("llama", {"cuda_graphs": "training"}),
     ("llama", {"sparse_attention": True, "cuda_graphs": ["generate", "forward"], "kinds": "attention"})],
)  # fmt: skip
def test_a_new_pickle_names_one_module_of_ours(model_type, options):
    model = patch_model(tiny(model_type, "cpu"), **options)
    verification = fastpatch.verify(torch.nn.LayerNorm(64), {"input": torch.randn(64, 64)})
    stored = pickle.dumps((model, patch_report(model), verification))
    assert {home for home, _ in names_of_ours_in(stored)} == {"fastpatch.pickles"}
    model, report, _ = pickle.loads(stored)
    assert report.patched and patch_report(model) == report


def test_pickles_open_in_a_process_that_has_not_imported_fastpatch(tmp_path):
    (new := tmp_path / "new.pickle").write_bytes(pickle.dumps(patch_report(patch_model(torch.nn.LayerNorm(8)))))
    script = "import pickle, sys; [pickle.load(open(name, 'rb')) for name in sys.argv[1:]]"
    subprocess.run(
        [sys.executable, "-c", script, new, Path(__file__).parent / "pickles/0.2.0/values.pickle"], check=True
    )


def test_old_pickles_need_none_of_the_private_modules_that_they_name(monkeypatch):
    stored = [path.read_bytes() for path in Path(__file__).parent.glob("pickles/*/*.pickle")]
    names = set().union(*map(names_of_ours_in, stored))
    for home in {home for home, name in names if name not in fastpatch.__all__}:
        monkeypatch.delitem(sys.modules, home)
    fastpatch.old_names.restore_all()
    assert all(hasattr(sys.modules[home], name) for home, name in names)

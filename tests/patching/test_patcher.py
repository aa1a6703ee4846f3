"""patch_model's contract: options, reversibility, and what a patched model must survive."""

import abc
import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn

import tiny_models
from fastpatch import FastLayerNorm, FastRMSNorm, FastT5LayerNorm, patch_model, patch_report, unpatch_model
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.patching import swap
from support import assert_as_accurate, launched_kernels, logits, tiny

families = pytest.mark.parametrize("model_type", ["t5", "llama", "gpt2"])
NORMS = ["rms_norm", "layer_norm"]


def patched_names(model, kind=None):
    return [entry.name for entry in patch_report(model).patched if kind in (None, entry.kind)]


def snapshot(model):
    return [(type(m), sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]


@pytest.mark.parametrize(
    ("model_type", "name", "ours"),
    [
        ("t5", "encoder.final_layer_norm", FastT5LayerNorm),
        ("llama", "model.norm", FastRMSNorm),
        ("cohere", "model.norm", FastLayerNorm),
    ],
)
def test_a_swapped_module_is_the_same_object_of_both_classes(model_type, name, ours):
    model = tiny(model_type)
    module, parameters, keys = model.get_submodule(name), list(model.parameters()), list(model.state_dict())
    stock, calls = type(module), []
    module.register_forward_hook(lambda *_: calls.append(1))
    assert patch_model(model) is model and not calls
    assert model.get_submodule(name) is module and isinstance(module, stock) and isinstance(module, ours)
    assert not isinstance(module, nn.LayerNorm), "that would change Trainer's weight decay"
    assert type(module).__name__ == stock.__name__ and repr(module).startswith(ours.__name__)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True)) and list(model.state_dict()) == keys
    logits(model)
    assert calls == [1]


@families
def test_unpatch_gives_exactly_the_stock_model(device, model_type):
    model = tiny(model_type, device, torch.bfloat16)
    before, expected = snapshot(model), logits(model, padded=True)
    logits(patch_model(patch_model(model)), padded=True)
    assert unpatch_model(model) is model
    assert snapshot(model) == before and torch.equal(logits(model, padded=True), expected)
    assert not patch_report(model).patched and not patch_report(model).skipped


@families
def test_another_model_on_the_same_config_stays_stock(model_type):
    first = tiny(model_type)
    before, config = snapshot(type(first)(first.config)), copy.deepcopy(vars(first.config))
    patch_model(first)
    assert snapshot(type(first)(first.config)) == before and vars(first.config) == config


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "count"), [("t5", 12), ("llama", 5), ("gpt2", 5)])
@pytest.mark.usefixtures("replay_on_cpu")
def test_each_norm_reported_as_patched_launches_the_kernel(model_type, count):
    model = patch_model(tiny(model_type), kinds=NORMS).cuda()
    with launched_kernels() as names:
        logits(model)
    report = patch_report(model)
    assert report.backend == "cuda" and names.count("norm") == len(report.patched) == count


def test_kinds_include_and_exclude():
    model = tiny("t5")
    assert not patched_names(patch_model(model, kinds="layer_norm"))
    patch_model(model, kinds=["rms_norm"], include="encoder", exclude=["*.block.1", "*final*"])
    assert patched_names(model) == [f"encoder.block.0.layer.{index}.layer_norm" for index in (0, 1)]
    reasons = {(entry.kind == "rms_norm", entry.reason) for entry in patch_report(model).skipped}
    assert reasons == {(True, "left out by include or exclude"), (False, "its kind was not asked for")}
    assert len(patched_names(patch_model(model), "rms_norm")) == 12


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kinds": ["rmsnorm"]}, ValueError, "kinds: expected one of 'rms_norm'.*got 'rmsnorm'"),
        ({"kinds": 3}, TypeError, "kinds: expected a string or a list of strings, got 3"),
        ({"include": "*.nrom"}, ValueError, r"include: expected a glob that matches.*got '\*.nrom'"),
        ({"exclude": ["model", "x"]}, ValueError, "exclude: expected a glob that matches.*got 'x'"),
        ({"exclude": [nn.Linear]}, TypeError, "exclude: expected a string"),
        ({"strict": "no"}, TypeError, "strict: expected True or False"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, kind, message):
    model = patch_model(tiny("llama"), include="model.norm")
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        patch_model(model, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize("was_patched", [False, True])
def test_ctrl_c_during_the_swaps_leaves_the_model_as_it_was(monkeypatch, was_patched):
    model, set_class = tiny("t5"), swap._set_class
    if was_patched:
        patch_model(model, exclude="decoder", fused_loss=True)
    before, expected = (snapshot(model), patch_report(model)), logits(model)

    def interrupted(module, cls):
        set_class(module, cls)
        if module is model.decoder.final_layer_norm:
            raise KeyboardInterrupt

    monkeypatch.setattr(swap, "_set_class", interrupted)
    with pytest.raises(KeyboardInterrupt):
        patch_model(model)
    assert (snapshot(model), patch_report(model)) == before and torch.equal(logits(model), expected)


@pytest.mark.parametrize("function", [patch_model, unpatch_model, patch_report])
def test_not_a_module(function):
    with pytest.raises(TypeError, match=r"model: expected a torch.nn.Module, got str"):
        function("t5-small")


def test_strict_asks_for_a_gpu_wherever_the_weights_sit():
    model = tiny("llama")
    if torch.cuda.is_available():
        assert patched_names(patch_model(model, strict=True))
    else:
        with pytest.raises(RuntimeError, match="strict=True"):
            patch_model(model, strict=True)
        assert not patched_names(model)


@families
def test_patching_leaves_the_rng_and_global_hooks_alone(model_type):
    model, calls = tiny(model_type).train(), []
    state = torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        patch_model(model)
    assert torch.equal(torch.get_rng_state(), state) and not calls and model.training
    assert patched_names(model) == patched_names(patch_model(tiny(model_type)))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu", torch.bfloat16)]
)
@families
def test_the_callers_modes_do_not_change_the_verdicts(mode, model_type):
    model = tiny(model_type)
    with mode():
        patch_model(model)
    assert patched_names(model) == patched_names(patch_model(tiny(model_type)))


def test_a_model_on_meta_can_be_patched_then_loaded():
    stock = tiny("t5")
    model = patch_model(tiny_models.skeleton("seq2seq", "t5")).eval()
    assert "meta" in patch_report(model).backend_reason
    model.load_state_dict(stock.state_dict(), assign=True)
    torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


@families
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(model_type, duplicate):
    model = patch_model(tiny(model_type))
    expected, twin = logits(model, padded=True), duplicate(model)
    assert patch_report(twin) == patch_report(model)
    for parameter in unpatch_model(model).parameters():
        parameter.data.zero_()
    assert torch.equal(logits(twin, padded=True), expected)
    assert snapshot(unpatch_model(twin)) == snapshot(model)


def test_a_shallow_copy_has_its_own_generate_and_forward():
    model = patch_model(tiny("llama"), fused_loss=True)
    twin, inputs = copy.copy(model), tiny_models.inputs(model)
    twin.generation_config = transformers.GenerationConfig(min_new_tokens=3, max_new_tokens=3)
    assert twin.generate(**inputs).shape[1] == 16 + 3
    twin.training = True
    labels = inputs["input_ids"]
    assert twin(**inputs, labels=labels).logits is None and model(**inputs, labels=labels).logits is not None
    assert vars(unpatch_model(twin)).keys() == vars(tiny("llama")).keys()


@families
def test_a_pickle_from_other_versions_opens_as_stock(monkeypatch, model_type):
    stored = pickle.dumps(patch_model(tiny(model_type)))
    monkeypatch.setattr(swap, "_stamp", lambda: "later versions")
    model = pickle.loads(stored)
    assert not patched_names(model) and "call patch_model again" in str(patch_report(model))
    assert torch.equal(logits(model, padded=True), logits(tiny(model_type), padded=True))


@families
def test_without_graphs_a_dropped_model_is_freed_at_once(model_type):
    model = patch_model(tiny(model_type), cuda_graphs=False)
    logits(model, padded=True)
    gc.collect()
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    with without_garbage_collection():
        del model
        assert not any(weight() is not None for weight in weights)


def test_a_checkpoint_loads_without_fastpatch(tmp_path):
    patch_model(tiny("t5")).save_pretrained(tmp_path / "patched")
    tiny("t5").save_pretrained(tmp_path / "stock")
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / path.name).read_bytes() == path.read_bytes()
    load = (
        "import sys, transformers; sys.modules['fastpatch'] = None; transformers.AutoModel.from_pretrained('patched')"
    )
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)


@families
def test_a_patched_model_can_be_moved_and_cast(device, model_type):
    model = patch_model(tiny(model_type)).to(device, torch.bfloat16)
    exact = logits(tiny(model_type, device, torch.float64))
    assert_as_accurate(logits(model), logits(tiny(model_type, device, torch.bfloat16)), exact)


def test_t5_loaded_in_fp16_keeps_its_fp32_stream(device, tmp_path):
    tiny("t5").save_pretrained(tmp_path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16).to(device)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    stock = logits(model, padded=True)
    exact = logits(tiny("t5", device, torch.float64), padded=True)
    assert_as_accurate(logits(patch_model(model), padded=True), stock, exact)


def test_the_report_prints_a_short_table():
    lines = str(patch_report(patch_model(tiny("llama"), exclude="model.norm"))).splitlines()
    assert lines[0].startswith("fastpatch: backend torch (the weights are on cpu")
    assert lines[1] == "  generate  will not replay: the model is on cpu, not on a CUDA GPU; move it to one"
    assert lines[4] == "  modules: 10 patched, 1 skipped"
    assert lines[8].split()[:4] == ["patched", "4", "rms_norm", "model.layers.*.input_layernorm,"]
    assert len(lines) == 10 and "model.norm" in lines[9]


def test_a_class_that_python_cannot_swap_stays_stock():
    class Block(abc.ABC, nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            return x + self.norm(x)

    model = patch_model(nn.Sequential(Block()))
    assert type(model[0]) is Block and "cannot swap" in str(patch_report(model))

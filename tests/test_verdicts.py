"""What the report and the log tell a user of replay, and of what is left stock."""

import logging
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from quantised import eight_bit

from calls import generate
from fastpatch import patch_model, patch_report
from steps import step
from support import tiny

pytestmark = pytest.mark.usefixtures("replay_on_cpu")


def verdict(model):
    return patch_report(model).replays["generate"].verdict


def wraps_forward(model):
    forward = model.model.forward
    model.model.forward = lambda *args, **kwargs: forward(*args, **kwargs)


@pytest.mark.parametrize(
    ("harm", "advice"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "lm_head has a hook; remove the hook"),
        (lambda model: model.lm_head.compile(backend=lambda graph, _: graph), "is compiled; leave out torch.compile"),
        (wraps_forward, "model has had its forward replaced; take that wrapper off"),
    ],
)
def test_an_obstacle_shows_before_the_first_call(device, harm, advice):
    model = patch_model(tiny("llama", device))
    assert verdict(model).startswith("nothing in the model's setup rules replay out")
    harm(model)
    assert verdict(model).startswith("will not replay") and verdict(model).endswith(advice)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"use_cache": False}, "pass use_cache=True"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "leave out output_hidden_states"),
        ({"cache_implementation": "static", "disable_compile": True}, 'pass cache_implementation="dynamic"'),
    ],
)
def test_a_cure_is_logged_once(device, caplog, options, cure):
    model = patch_model(tiny("llama", device))
    with caplog.at_level(logging.WARNING, "fastpatch"):
        generate(model, new=4, **options), generate(model, new=4, **options)
        assert verdict(model).startswith("not replayed") and cure in verdict(model)
        generate(model, new=1), generate(model, new=4)
    (message,) = (record.getMessage() for record in caplog.records if record.name == "fastpatch")
    assert cure in message and verdict(model) == "1 of 4 calls replayed"


def test_only_the_calls_that_a_model_has_get_a_verdict():
    assert list(patch_report(patch_model(tiny("llama").model)).replays) == ["forward", "training"]
    assert not patch_report(patch_model(torch.nn.LayerNorm(8))).replays
    assert verdict(patch_model(tiny("llama"), cuda_graphs=False)) == 'not replayed: cuda_graphs leaves out "generate"'


@pytest.mark.parametrize(
    ("model_type", "kinds"), [("llama", set()), ("mixtral", {"experts"}), ("bloom", {"attention"})]
)
def test_large_parts_that_are_left_stock_are_listed(model_type, kinds):
    assert {entry.kind for entry in patch_report(patch_model(tiny(model_type))).left_stock} == kinds


def test_quantised_layers_are_listed(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, use_kernels=False)
    report = patch_report(patch_model(model))
    assert not report.left_stock and sum("FastQuantizedLinear" in entry.reason for entry in report.patched) == 14
    eight_bit(model := tiny("llama"), tiny("llama"), "Int8WeightOnlyConfig")
    assert [entry.kind for entry in patch_report(patch_model(model)).left_stock] == ["quantised"] * 14


def test_a_fused_loss_that_has_not_run_is_not_shown_as_working():
    def loss_entries():
        report = patch_report(model)
        return [[x.reason for x in entries if x.kind == "loss"] for entries in (report.patched, report.skipped)]

    model = patch_model(tiny("llama").train(), fused_loss=True)
    assert loss_entries() == [["has not run: no training call with labels has reached it"], []]
    ours, model.forward = model.forward, MethodType(lambda self, **inputs: self.model(**inputs), model)
    assert loss_entries() == [[], ["the model's forward was replaced, as by a trainer's own loss"]]
    model.forward = ours
    step(model)
    assert loss_entries() == [["runs as FastLossHead"], []]


def test_an_unknown_pipeline_is_told_which_part_to_pass():
    with pytest.raises(TypeError, match=r"pass its \.text_encoder or \.unet$"):
        patch_model(SimpleNamespace(text_encoder=torch.nn.Identity(), scheduler=None, unet=torch.nn.Identity()))

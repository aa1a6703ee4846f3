"""fastpatch.verify, on right and on deliberately wrong patches."""

import copy

import pytest
import torch
import transformers

import tiny_models
from fastpatch import patch_model, patch_report, verify
from support import FLOATS, error, logits, tiny, word_tokenizer

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("model_type", ["t5", "qwen3"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.usefixtures("replay_on_cpu")
def test_its_figures_are_the_rules(device, model_type, dtype):
    stock = tiny(model_type, device, dtype)
    exact = logits(copy.deepcopy(stock).to(torch.float64 if dtype is torch.float32 else torch.float32))
    ours, expected = logits(patch_model(copy.deepcopy(stock))), logits(stock)
    result = verify(stock, tiny_models.inputs(stock))
    assert result and result.first_difference is None
    assert result.stock_error == pytest.approx(error(expected, exact), rel=1e-3)
    assert result.patched_error == pytest.approx(error(ours, exact), rel=1e-3)
    assert result.allowed_error == 1.25 * result.stock_error + 2 * torch.finfo(dtype).eps
    assert result.token_agreement == (ours.argmax(-1) == expected.argmax(-1)).double().mean()


@pytest.mark.parametrize("patched", [False, True])
def test_the_model_and_the_inputs_stay_as_they_were(device, patched):
    model = tiny("t5", device, torch.bfloat16).train()
    model = patch_model(model, kinds="rms_norm") if patched else model
    weights, report = copy.deepcopy(model.state_dict()), patch_report(model)
    cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    assert verify(model, tiny_models.inputs(model, padded=True) | {"past_key_values": cache}, reference_device="cpu")
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.training and model.lm_head.weight.requires_grad and cache.get_seq_length() == 0
    assert patch_report(model) == report


def spoil(module):
    plan = module._fastpatch_plan
    if hasattr(plan, "recipe"):
        vars(module)["_fastpatch_plan"] = plan._replace(recipe=plan.recipe._replace(offset=float("nan")))
    else:
        vars(module)["_fastpatch_plan"] = plan._replace(rotation=plan.rotation._replace(interleaved=True))


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm", "model.layers.1.self_attn", "model.norm"])
def test_it_names_the_first_wrong_module(device, name):
    model = patch_model(tiny("qwen3", device))
    for wrong in {name, "model.norm"}:
        spoil(model.get_submodule(wrong))
    result = verify(model, tiny_models.inputs(model, padded=True, rows=4))
    assert not result and result.first_difference == name


def test_autocast_does_not_reach_the_reference(device):
    model = tiny("llama", device)
    with torch.autocast(device, torch.bfloat16):
        result = verify(model, tiny_models.inputs(model))
    assert result and 1e-3 < result.stock_error < 0.1


def test_a_module_that_gives_no_logits():
    result = verify(
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)), {"input": torch.randn(64, 64)}
    )
    assert result and result.token_agreement is None


def test_a_classifier_is_judged_by_its_hidden_states_too(device):
    config = transformers.ViTConfig(**SMALL, image_size=32, patch_size=4)
    model = patch_model(transformers.ViTForImageClassification(config).to(device))
    inputs = {"pixel_values": torch.randn(1, 3, 32, 32, device=device)}
    result = verify(model, inputs)
    assert result and result.token_agreement is None and result.stock_error > 0
    plan = model.vit.layernorm._fastpatch_plan
    vars(model.vit.layernorm)["_fastpatch_plan"] = plan._replace(recipe=plan.recipe._replace(eps=1.0))
    assert verify(model, inputs).first_difference == "vit.layernorm"


def test_a_mask_of_samples_does_not_hide_frames(device):
    convolution = {"conv_dim": [32], "conv_stride": [8], "conv_kernel": [8], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **convolution)).to(device)
    mask = (torch.arange(800, device=device) < 600).long()[None]
    assert verify(model, {"input_values": torch.randn(1, 800, device=device), "attention_mask": mask})


def test_a_model_that_draws_random_numbers(device):
    class Noisy(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + torch.rand(x.shape, device=x.device)

    x, state = torch.randn(64, 64, device=device), torch.get_rng_state()
    result = verify(Noisy(64, device=device), {"x": x})
    assert result and result.stock_error < 1e-6 and torch.equal(state, torch.get_rng_state())


def test_a_wrapper_works_or_names_its_model():
    model, inputs = tiny("llama"), tiny_models.inputs(tiny("llama"))
    with pytest.raises(TypeError, match=r"pass model.get_submodule\('0'\)"):
        verify(torch.nn.Sequential(model), inputs)  # as a SentenceTransformer is
    with pytest.raises(TypeError, match=r"pass .*\.model"):
        verify(transformers.pipeline("text-generation", model, tokenizer=word_tokenizer(), device="cpu"), inputs)


def test_bad_input():
    model, inputs = tiny("llama"), {"input_ids": torch.ones(1, 32, dtype=torch.long)}
    with pytest.raises(TypeError, match=r"inputs: expected a mapping .* got Tensor"):
        verify(model, inputs["input_ids"])
    with pytest.raises(ValueError, match="inputs: expected enough for 4096 output values, got 512"):
        verify(model, {"input_ids": inputs["input_ids"][:, :2]})
    with pytest.raises(ValueError, match=r"model: expected plain .* on meta"):
        verify(tiny("llama", "meta"), inputs)
    model.lm_head.weight.data[0, 0] = float("inf")
    with pytest.raises(ValueError, match="model: expected finite output from stock"):
        verify(model, inputs)

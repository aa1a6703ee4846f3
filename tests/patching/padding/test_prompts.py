"""generate computes only a prompt's real tokens, wherever nobody could tell."""

import copy

import peft
import pytest
import torch
import transformers
from quantised import four_bit

from fastpatch import patch_model, patch_report
from fastpatch.generation import prompt
from fastpatch.patching.padding import context
from pass_cases import packed_calls, ragged
from support import assert_as_accurate, tiny

OPTIONS = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture
def prompt_logits(monkeypatch):
    """Those that each prompt has given to its loop."""
    found, original = [], prompt.skipping_unseen_padding

    def spy(*args):
        found.append((outputs := original(*args)).logits[:, -1].clone())
        return outputs

    monkeypatch.setattr(prompt, "skipping_unseen_padding", spy)
    return found


def pair(device, model_type="llama", dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **overrides)
    return patch_model(copy.deepcopy(stock)), stock


def first_logits(model, inputs):
    return model.generate(**inputs, **OPTIONS, return_dict_in_generate=True, output_logits=True).logits[0]


def compare(ours, stock, inputs=None, **options):
    """Gives the number of calls of layers that were packed."""
    inputs, before = inputs or ragged(stock.device, side="left"), packed_calls(ours)
    assert torch.equal(*(model.generate(**inputs, **OPTIONS | options) for model in (ours, stock)))
    return packed_calls(ours) - before


@pytest.mark.parametrize(
    "model_type",
    ["llama", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt", "olmo2", "cohere", "ministral3",
     "qwen3_moe", "mixtral", "glm4_moe"],
)  # fmt: skip
def test_prompts_of_any_shape_get_stocks_logits_and_tokens(device, model_type, prompt_logits):
    is_bf16 = device == "cuda" and model_type in ("qwen3_moe", "mixtral", "glm4_moe")  # Others wait for the GPU.
    ours, stock = pair(device, model_type, torch.bfloat16 if is_bf16 else torch.float32)
    exact = copy.deepcopy(stock).float()
    for lengths in (24, 7, 1, 12), (3, 40), (2, 150, 31):
        inputs, before = ragged(device, lengths, "left"), packed_calls(ours)
        tokens = ours.generate(**inputs, **OPTIONS)
        assert packed_calls(ours) - before == stock.config.num_hidden_layers
        if is_bf16:
            assert_as_accurate(
                prompt_logits[-1].float(), first_logits(stock, inputs), first_logits(exact, inputs), torch.bfloat16
            )
        else:
            torch.testing.assert_close(prompt_logits[-1], first_logits(stock, inputs), atol=1e-4, rtol=1e-4)
            assert torch.equal(tokens, stock.generate(**inputs, **OPTIONS))
    assert "on real tokens alone" in repr(patch_report(ours))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_in_bf16_every_call_has_the_same_bits_and_is_as_accurate_as_stock(device, model_type, prompt_logits):
    (ours, stock), inputs = pair(device, model_type, torch.bfloat16), ragged(device, (40, *range(1, 17)), "left")
    for _ in range(5):
        ours.generate(**inputs, **OPTIONS)
    assert packed_calls(ours) == 10 and all(torch.equal(x, prompt_logits[0]) for x in prompt_logits)
    exact = first_logits(copy.deepcopy(stock).float(), inputs)
    assert_as_accurate(prompt_logits[0].float(), first_logits(stock, inputs), exact, torch.bfloat16)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}], ids=str)
def test_other_loops(device, options):
    assert compare(*pair(device), **options) == 2


@pytest.mark.parametrize("weights", ["LoRA", "4 bits"])
def test_adapters_and_quantised_layers(device, weights):
    def model():
        torch.manual_seed(0)
        if weights == "LoRA":
            adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
            return peft.get_peft_model(tiny("llama", device), adapter).eval()
        four_bit(quantised := tiny("llama", device), tiny("llama", device), compute_dtype=torch.float32)
        return quantised

    assert compare(patch_model(model()), model()) == 2


def test_a_holed_mask_and_inference_mode(device):
    inputs = ragged(device, side="left")
    inputs["attention_mask"][0, 3:9] = 0
    with torch.inference_mode():
        assert compare(*pair(device, "mistral"), inputs) == 2


def test_one_rows_nan_stays_in_its_row(device, prompt_logits):
    (ours, stock), inputs = pair(device), ragged(device, side="left")
    assert compare(ours, stock, inputs) == 2
    ours.get_input_embeddings().weight.data[3] = torch.nan
    inputs["input_ids"][1, -2] = 3
    ours.generate(**inputs, **OPTIONS)
    assert prompt_logits[1][1].isnan().all() and not patch_report(ours).programs.padded
    torch.testing.assert_close(prompt_logits[1][[0, 2, 3]], prompt_logits[0][[0, 2, 3]], atol=1e-4, rtol=1e-4)


class OwnNorm(torch.nn.RMSNorm):
    pass


def hook_a_layer(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)


def hook_the_head(model):
    model.lm_head.register_forward_pre_hook(lambda *_: None)


def use_an_own_norm(model):
    model.model.norm = OwnNorm(128, device=model.device)


def wrap_a_forward(model):
    inner = model.model.norm.forward
    model.model.norm.forward = lambda x: inner(x)


def watch_the_outputs(model):
    inner = model._update_model_kwargs_for_generation
    model._update_model_kwargs_for_generation = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize("change", [hook_a_layer, hook_the_head, use_an_own_norm, wrap_a_forward, watch_the_outputs])
def test_code_of_the_users_keeps_the_padding(device, change):
    ours, stock = pair(device)
    assert compare(ours, stock) == 2
    change(ours), change(stock)
    assert compare(ours, stock) == 0


def test_so_does_a_replaced_class_forward(device, monkeypatch):
    (ours, stock), cls = pair(device), transformers.LlamaModel
    monkeypatch.setattr(cls, "forward", lambda self, original=cls.forward, **kwargs: original(self, **kwargs))
    assert compare(ours, stock) == 0


@pytest.mark.parametrize("is_given", [False, True])
def test_a_cache_that_the_caller_sees_has_stocks_padding(device, is_given):
    inputs, keys = ragged(device, side="left"), []
    for model in (models := pair(device)):
        given = transformers.DynamicCache(config=model.config)
        options = {"past_key_values": given} if is_given else {"return_dict_in_generate": True}
        output = model.generate(**inputs, **OPTIONS, **options)
        keys.append((given if is_given else output.past_key_values).layers[1].keys)
    torch.testing.assert_close(*keys, atol=1e-4, rtol=1e-4)
    assert not packed_calls(models[0])


def test_calls_that_need_their_padding_or_would_not_gain_keep_it(device, monkeypatch):
    ours, stock = pair(device)
    assert compare(ours, stock, ragged(device, side="right")) == 0
    assert compare(ours, stock, ragged(device, (24, 23, 20), "left")) == 0
    assert compare(ours, stock, prefill_chunk_size=16) == 0
    assert compare(ours, stock) == 2
    monkeypatch.setattr(context, "LEAST_WORK", 2**33)
    assert compare(ours, stock) == 0


@pytest.mark.parametrize("model_type", ["recurrent_gemma", "lfm2", "gpt_oss"])
def test_stacks_with_other_mixers_run_as_before(device, model_type):
    assert compare(*pair(device, model_type)) == 0


def test_if_a_later_layer_mixes_tokens_the_prompt_runs_again_and_only_once(device):
    ours, stock = pair(device)
    for model in ours, stock:
        model.model.layers[1].mlp.act_fn = torch.nn.Softmax(dim=1)
    assert [compare(ours, stock) for _ in range(3)] == [1, 0, 0]
    assert patch_report(ours).programs.padded == {"runs softmax, which may mix tokens": 1}
    for model in ours, stock:
        model.model.layers[1].mlp.act_fn = torch.nn.Softmax(dim=2)
    assert compare(ours, stock) == 2 and not patch_report(ours).programs.padded


def test_so_it_does_if_the_models_own_code_reads_padding(device):
    ours, stock = pair(device)
    for model in ours, stock:
        model.model.norm = torch.nn.Softmax(dim=1)
    assert [compare(ours, stock) for _ in range(3)] == [2, 0, 0]
    assert "own code reads padding" in repr(patch_report(ours))


def test_dropout_draws_stocks_masks(device):
    ours, stock = (model.train() for model in pair(device, "gpt2", attn_pdrop=0.0))
    inputs, results = ragged(device, side="left"), []
    for model in ours, stock:
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **OPTIONS | {"max_new_tokens": 1}))
    assert torch.equal(*results) and not packed_calls(ours)
    assert compare(ours.eval(), stock.eval()) == 2

"""generate() with replayed steps, against stock."""

import array
import copy
import gc
import inspect
import pickle
import types
import weakref
from collections import Counter

import peft
import pytest
import torch
import transformers

import tiny_models
from calls import (
    LOGITS,
    Listener,
    assert_same,
    assert_same_caches,
    cache_tensors,
    families,
    forced,
    generate,
    kernels_of_a_step,
    pair,
    prompts,
    recorded_steps,
)
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.generation.state import cache as static_cache
from fastpatch.graphs import cache as graph_cache
from support import HALVES, assert_as_accurate, pretrained, tiny
from tape import as_torchs


@pytest.mark.parametrize("model_type", ["llama", "t5", "bart", "qwen3_next", "mamba2", "gemma4_text"])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9}, {"num_beams": 3, "repetition_penalty": 1.3}],
    ids=str,
)
def test_results_and_returned_caches_are_stocks_and_stay_so(device, model_type, options):
    ours, stock = pair(device, model_type)
    first, expected = assert_same(ours, stock, **options)
    assert_same(ours, stock, cut=3, **options)
    assert patch_report(ours).replay_reason == "9 steps were replayed"
    torch.testing.assert_close(first.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert_same_caches(first, expected)


@families
@pytest.mark.parametrize("do_sample", [False, True])
def test_stopping_early_leaves_stocks_tokens_and_rng(device, model_type, do_sample):
    ours, stock = pair(device, model_type)
    ends = generate(stock, do_sample=do_sample)[:, -3].tolist()
    options = {"new": 10**9, "min_new_tokens": 0, "do_sample": do_sample, "eos_token_id": ends, "pad_token_id": 0}
    generate(ours)
    results = [(generate(model, **options), torch.rand(3, device=device)) for model in (ours, stock)]
    torch.testing.assert_close(*results)


@families
def test_the_cache_grows_with_the_text_and_graphs_are_bounded(device, model_type, monkeypatch):
    monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 4)
    monkeypatch.setattr(graph_cache, "MOST_IDLE", 2)
    ours, stock = pair(device, model_type)
    assert_same(ours, stock, new=60)
    assert len(recorded_steps(ours)) == 2


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_sliding_window_before_and_after_it_fills(device, model_type, beams):
    ours, stock = pair(device, model_type, sliding_window=26)
    assert_same(ours, stock, new=20, num_beams=beams)
    results = assert_same(ours, stock, new=30, num_beams=beams)
    assert patch_report(ours).replay_reason == "29 steps were replayed"
    assert_same_caches(*results)


def test_a_window_that_only_the_cache_applies_is_caught(device):
    ours, _ = pair(device, dtype=torch.bfloat16, sliding_window=26)  # Llama's mask knows no window
    generate(ours, new=20)
    assert (
        patch_report(ours).replay_reason
        == "8 steps were replayed, and not others, as a static cache changes its logits"
    )


def test_a_second_turn_on_a_kept_cache(device):
    results = []
    for model in pair(device):
        cache = transformers.DynamicCache(config=model.config)
        text = generate(model, past_key_values=cache)
        text = torch.cat([text, text[:, 6:9]], 1)
        mask = torch.ones_like(text)
        mask[1, :5] = 0
        results.append(
            (generate(model, input_ids=text, attention_mask=mask, past_key_values=cache), cache_tensors(cache))
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "t5", "qwen3_next"])
def test_a_first_token_that_ends_the_text_leaves_stocks_cache(device, model_type, monkeypatch):
    ours, stock = pair(device, model_type)
    ends = generate(stock, new=1)[:, -1].tolist()
    assert_same(ours, stock)
    (step,), loads = recorded_steps(ours), []
    monkeypatch.setattr(step.inputs, "load", lambda *a, load=step.inputs.load, **k: loads.append(load(*a, **k)))
    options = {"min_new_tokens": 0, "eos_token_id": ends, "pad_token_id": 0}
    assert_same_caches(*assert_same(ours, stock, replayed=False, **options))
    assert len(loads) == 1  # the step was ready before the token was read


def test_beams_on_a_given_cache_whose_rows_differ(device):
    models, results = pair(device), []
    for model in models:
        generate(model, num_beams=2)
        inputs, cache = prompts(model), transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model(inputs["input_ids"][:, :8].repeat(2, 1), past_key_values=cache)
        results.append(generate(model, num_beams=2, past_key_values=cache, **LOGITS).logits)
    assert patch_report(models[0]).replayed
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_streamers_and_processors_see_what_they_would_in_stock(device):
    models, listeners = pair(device), [Listener(), Listener()]
    for model, listener in zip(models, listeners, strict=True):
        generate(model, streamer=listener, logits_processor=[listener])
    assert patch_report(models[0]).replayed and listeners[0].heard == listeners[1].heard


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
        lambda model: setattr(model.config, "num_hidden_layers", 2) or model.model.norm.weight.data.neg_(),
        lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Tanh().eval()),
        lambda model: model.half().float(),
        lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight.data)),
        lambda model: setattr(layer := model.model.layers[0].self_attn.o_proj.weight, "data", layer.data.T),
        lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    ],
)
def test_no_change_leaves_a_stale_graph(device, change):
    ours, stock = pair(device)
    generate(ours)
    for model in ours, stock:
        torch.manual_seed(0)
        change(model)
    assert_same(ours, stock)


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.options = inner, types.SimpleNamespace(gain=1.0)

    def forward(self, x):
        return self.inner(x) * self.options.gain


def test_a_setting_inside_an_object_leaves_no_stale_graph(device):
    models = pair(device)
    for model in models:
        model.model.layers[0].mlp = Steered(model.model.layers[0].mlp)
    assert_same(*models)
    for model in models:
        model.model.layers[0].mlp.options.gain = -3.0
    assert_same(*models)


def test_a_replaced_global_or_method_leaves_no_stale_graph(device, monkeypatch):
    ours, stock = pair(device)
    source = inspect.getmodule(type(stock))
    assert_same(ours, stock)
    monkeypatch.setattr(source, "rotate_half", lambda x: x.flip(-1))
    assert_same(ours, stock)
    monkeypatch.setattr(source.LlamaRMSNorm, "forward", lambda self, x: x.tanh() * self.weight)
    assert_same(ours, stock)


def test_a_shallow_copy_generates_with_its_own_config(device):
    ours, stock = pair(device)
    generate(ours)
    twins = [copy.copy(model) for model in (ours, stock)]
    for twin in twins:
        twin.generation_config = transformers.GenerationConfig(repetition_penalty=3.0, pad_token_id=0)
    assert_same(*twins)
    assert_same(ours, stock)


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "roberta"])
@pytest.mark.parametrize("stops_by", ["an end token", "a criterion"])
def test_no_step_runs_past_the_end_of_a_table_of_positions(device, model_type, stops_by):
    ours, stock = pair(device, model_type, max_position_embeddings=64)
    inputs = {"input_ids": torch.randint(10, 90, (1, 50), device=device), "min_new_tokens": 1, "max_new_tokens": 100}
    last = 7

    class EndsAtTheFifteenth(transformers.LogitsProcessor):
        def __call__(self, text, scores):
            return scores.index_fill(1, text.new_tensor([last]), 1e9 if text.shape[1] == 64 else -1e9)

    ending = {"eos_token_id": last, "logits_processor": [EndsAtTheFifteenth()]}
    if stops_by == "a criterion":
        ending = {
            "eos_token_id": None,
            "stopping_criteria": [lambda text, _: text.new_tensor([text.shape[1] == 65]).bool()],
        }
    expected = stock.generate(**inputs, **ending)
    assert expected.shape == (1, 65)
    assert torch.equal(ours.generate(**inputs, **ending), expected) and patch_report(ours).replayed


def test_a_switched_adapter(device):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model.add_adapter("second", config)
        return model.eval()

    ours, stock = map(adapted, pair(device))
    assert_same(ours, stock)
    ours.set_adapter("second"), stock.set_adapter("second")
    assert_same(ours, stock)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same(ours, stock)


def with_head(model, forward):
    model.lm_head.__class__ = type("Head", (torch.nn.Linear,), {"forward": forward})


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return torch.nn.Linear.forward(self, x).roll(self.calls, -1)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda model: model.model.norm.__setattr__("forward", torch.tanh), {}, "model.norm has had its forward"),
        (
            lambda model: with_head(model, lambda m, x: x @ m.weight.T * len(x.tolist())),
            {},
            "to the host at test_replay.py:",
        ),
        (lambda model: model.model.norm.register_forward_hook(lambda *args: -args[2]), {}, "model.norm has a hook"),
        (lambda model: with_head(model, counting), {}, "keeps state on the model"),
        (
            lambda model: with_head(model, lambda m, x: x @ m.weight.T * x.std().item()),
            {},
            "changing value at test_replay.py:",
        ),
        (lambda model: None, {"output_hidden_states": True}, "hidden states"),
        (lambda model: None, {"use_cache": False}, "keeps no cache"),
        (lambda model: None, {"cache_implementation": "static", "disable_compile": True}, "a StaticCache"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_and_says_why(device, change, options, reason):
    ours, stock = pair(device)
    change(ours), change(stock)
    for _ in range(2):  # under a head that must run as written, the backbone replays
        assert_same(ours, stock, replayed=type(ours.lm_head) is not torch.nn.Linear, do_sample=True, **options)
        assert reason in patch_report(ours).replay_reason and reason in str(patch_report(ours))
    if device == "cuda":
        torch.cuda.empty_cache()  # which an unfinished capture would make raise
    assert_same(*pair(device))


def test_dynamic_rope_replays_until_it_rescales(device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ours, stock = pair(device, rope_parameters=rope, max_position_embeddings=22)
    assert_same(ours, stock, do_sample=True)
    assert "and not others" in patch_report(ours).replay_reason
    assert_same(ours, stock, cut=5, new=8)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_rope_that_switches_its_factors_at_a_length(device, model_type):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 22}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    own = {"original_max_position_embeddings": 22} if model_type == "phi3" else {}
    ours, stock = pair(device, model_type, rope_parameters=rope, **own)
    for options in ({"new": 6}, {"new": 20}, {"new": 6, "cut": 1}):
        assert_same(ours, stock, **options)


def test_an_encoder_row_with_no_token_runs_eagerly(device):
    ours, stock = pair(device, "t5")
    generate(ours)
    mask = tiny_models.inputs(stock, padded=True)["attention_mask"] * torch.tensor([[1], [0]], device=device)
    assert_same(ours, stock, replayed=False, attention_mask=mask)


def test_a_value_that_the_graph_froze_is_caught(device):
    ours, drift = pair(device)[0], array.array("i", [0])  # in a library's code, no guard looks into it
    with_head(ours, as_torchs(lambda m, x: x @ m.weight.T * (1 + 0.01 * drift[0])))
    generate(ours, logits_processor=[lambda tokens, scores: drift.__setitem__(0, tokens.shape[1]) or scores])
    assert patch_report(ours).replay_reason == "a replayed step differs from an eager one"


def test_an_interrupt_leaves_the_model_and_a_passed_cache_usable(device):
    def interrupt(tokens, scores):
        if tokens.shape[1] == 22:
            raise KeyboardInterrupt
        return scores

    models, caches = pair(device), [transformers.DynamicCache(), transformers.DynamicCache()]
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            generate(model, logits_processor=[interrupt], past_key_values=cache)
    assert_same(*models, cut=2)
    torch.testing.assert_close(*map(cache_tensors, caches), atol=1e-3, rtol=1e-3)


def test_graphs_made_in_inference_mode_serve_calls_outside_it(device):
    ours, stock = pair(device)
    with torch.inference_mode():
        assert_same(ours, stock)
    assert_same(ours, stock)


def test_copies_replay_on_their_own_and_unpatching_frees_the_graphs(device):
    ours, stock = pair(device)
    generate(ours)
    assert inspect.signature(ours.generate) == inspect.signature(stock.generate)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    keys = weakref.ref(recorded_steps(ours)[0].graph)
    unpatch_model(ours).lm_head.weight.data.zero_()
    gc.collect()
    assert keys() is None and "generate" not in vars(ours)
    for twin in copies:
        assert_same(twin, stock)


def test_cuda_graphs_false(device):
    ours, stock = pair(device)
    assert_same(patch_model(ours, cuda_graphs=False), stock, replayed=False)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "phi3", "gemma2", "t5", "mt5"])
@pytest.mark.parametrize("dtype", HALVES)
def test_step_logits_in_half_types(device, model_type, dtype):
    ours, stock = pair(device, model_type, dtype)
    inputs = prompts(stock)
    tokens = torch.randint(10, 90, (2, 40), device=device)
    assert_as_accurate(*(forced(m, tokens, **inputs) for m in (ours, stock, copy.deepcopy(stock).float())), dtype)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason


@pytest.mark.hub
@pytest.mark.gpu
def test_pretrained_t5():
    name = pretrained("google-t5/t5-small")
    texts = [
        "translate English to German: The house is wonderful, and the garden is full of flowers.",
        "summarize: " + "The river rose in the night. " * 20,
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to("cuda")
    exact = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).cuda()
    ours = patch_model(copy.deepcopy(exact))
    for beams in (4, 1):
        tokens, expected = (model.generate(**inputs, max_new_tokens=30, num_beams=beams) for model in (ours, exact))
        assert torch.equal(tokens, expected) and patch_report(ours).replayed
    for dtype in HALVES:
        stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, use_kernels=False).cuda()
        ours = patch_model(copy.deepcopy(stock))
        assert_as_accurate(*(forced(model, tokens, **inputs) for model in (ours, stock, exact)), dtype)
        assert patch_report(ours).replayed, patch_report(ours).replay_reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "products", "attentions", "others"),
    [("qwen2", 4, 1, {"interpret": 1}), ("mt5", 6, 2, {"interpret": 3})],
)
def test_the_profiler_sees_a_replayed_step_on_the_decode_kernels(model_type, products, attentions, others):
    ours = pair("cuda", model_type, torch.bfloat16)[0]
    generate(ours)
    two_layers_and_a_head = {"matvec": 2 * products + 1, "decode_attention": 2 * attentions}
    launches = Counter(kernels_of_a_step(ours))
    assert launches.pop("cache_write", 0) <= (model_type == "mt5")  # its first layer may make its bias after the write
    assert launches == two_layers_and_a_head | others


def test_a_model_with_the_fused_loss_still_replays(device):
    ours, stock = pair(device)
    assert_same(patch_model(ours, fused_loss=True), stock)


@pytest.mark.hub
def test_a_pipeline(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained("google-t5/t5-small"))
    models = pair(device, vocab_size=len(tokenizer))
    pipelines = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device) for model in models
    ]
    ours, stock = (pipeline("The house is", max_new_tokens=8, do_sample=False) for pipeline in pipelines)
    assert ours == stock and patch_report(models[0]).replayed


class Wrapping(transformers.LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        return super().generate(*args, **kwargs, suppress_tokens=[5])


class Streaming(transformers.LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        self.listener = Listener()
        return super().generate(*args, streamer=self.listener, **kwargs)


@pytest.mark.parametrize(("cls", "replays"), [(Wrapping, True), (Streaming, False)])
def test_a_generate_of_the_models_own(device, cls, replays):
    stock = cls(tiny("llama").config).to(device).eval()
    ours = patch_model(copy.deepcopy(stock))
    assert_same(ours, stock, replayed=replays)
    assert replays or ours.listener.heard == stock.listener.heard


def test_inputs_that_change_shape_at_each_step_are_not_recorded_again_and_again(device):
    class Growing(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids, **kwargs) | {"history": input_ids[0]}

    stock = Growing(tiny("llama").config).to(device).eval()
    ours = patch_model(copy.deepcopy(stock))
    assert_same(ours, stock, replayed=False, new=40)
    assert "change shape" in patch_report(ours).replay_reason and len(recorded_steps(ours)) <= 4

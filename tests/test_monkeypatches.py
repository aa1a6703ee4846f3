"""Users replace the very functions that our code stands in for. The replacement must then run, as in stock."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import GenerationMixin, cache_utils
from transformers.generation import logits_process, utils
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from calls import LOGITS, Listener, generate, pair
from fastpatch import SparseAttentionConfig, patch_model, patch_report
from fastpatch.compat import modeling
from pass_cases import WARM_UP, assert_same_output, counts, text
from tiny_models import VOCAB

pytestmark = pytest.mark.usefixtures("replay_on_cpu")


def replacing(owner, name, change):
    """`change` takes the real function and then its arguments. The replacement passes for the real one."""

    def install(monkeypatch):
        is_table = not isinstance(owner, type) and hasattr(owner, "keys")
        real = owner[name] if is_table else getattr(owner, name)
        wrapper = functools.wraps(real)(lambda *args, **kwargs: change(real, *args, **kwargs))
        (monkeypatch.setitem if is_table else monkeypatch.setattr)(owner, name, wrapper)

    return install


def halved(real, *args, **kwargs):
    result = real(*args, **kwargs)
    return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2


def negated_from_the_twentieth_token(real, *args, **kwargs):
    """No check of an early step can see it."""
    keys, values = real(*args, **kwargs)
    return keys, values if keys.shape[2] < 20 else -values


def without_old_keys(real, cache, new_keys, *args, **kwargs):
    keys, values = real(cache, new_keys, *args, **kwargs)
    return (keys[:, :, -4:], values[:, :, -4:]) if new_keys.shape[2] == 1 else (keys, values)


def with_reversed_scores(real, *args, logits_processor, **kwargs):
    processors = transformers.LogitsProcessorList([lambda _, scores: scores.flip(-1), *logits_processor])
    return real(*args, logits_processor=processors, **kwargs)


def with_reversed_candidates(real, *args, accumulated_log_probs, **kwargs):
    return real(*args, accumulated_log_probs=accumulated_log_probs.flip(-1), **kwargs)


def on_reversed_scores(real, scores, *args, **kwargs):
    is_vocabulary = scores.shape[-1] == VOCAB
    return real(scores.flip(-1) if is_vocabulary else scores, *args, **kwargs)


def with_other_tokens(real, *args, **kwargs):
    inputs = real(*args, **kwargs)
    return inputs | {"input_ids": inputs["input_ids"] // 2}


def transformers_sdpa_before_we_look(monkeypatch):
    replacing(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved)(monkeypatch)
    monkeypatch.setattr(modeling, "stock_sdpa", functools.partial(ALL_ATTENTION_FUNCTIONS.get, "sdpa"))


def replacing_gather_of_beams(monkeypatch):
    real = GenerationMixin._gather_beams
    monkeypatch.setattr(GenerationMixin, "_gather_beams", staticmethod(lambda x, indices: real(x, indices.flip(1))))


def every_experts_function(monkeypatch):
    for name in moe.ALL_EXPERTS_FUNCTIONS._global_mapping.keys() - {"fastpatch", "batched_mm"}:
        replacing(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, name, halved)(monkeypatch)


TORCH_SDPA = replacing(F, "scaled_dot_product_attention", halved)
TABLE_SDPA = replacing(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved)
BIAS_HELPER = replacing(sdpa_attention, "create_position_bias_mask", halved)
LAYER_UPDATE = replacing(cache_utils.DynamicLayer, "update", halved)
BEAMS, UNPADDED = {"num_beams": 2}, {"attention_mask": None}
IN_GENERATE = {
    "torch's SDPA": ("llama", TORCH_SDPA, {}),
    "torch's SDPA in T5": ("t5", TORCH_SDPA, {}),
    "the table's SDPA": ("llama", TABLE_SDPA, {}),
    "the table's SDPA in T5": ("t5", TABLE_SDPA, {}),
    "transformers' SDPA": ("llama", transformers_sdpa_before_we_look, {}),
    "experts": ("qwen3_moe", every_experts_function, {}),
    "a layer's update": ("llama", LAYER_UPDATE, {}),
    "a layer's update in T5": ("t5", LAYER_UPDATE, {}),
    "a late update": ("llama", replacing(cache_utils.DynamicLayer, "update", negated_from_the_twentieth_token), {}),
    "an evicting update": ("llama", replacing(cache_utils.Cache, "update", without_old_keys), UNPADDED),
    "a reorder": ("llama", replacing(cache_utils.CacheLayerMixin, "reorder_cache", lambda *_: None), BEAMS),
    "the sampling loop": ("llama", replacing(GenerationMixin, "_sample", with_reversed_scores), {}),
    "the beam loop": ("llama", replacing(GenerationMixin, "_beam_search", with_reversed_scores), BEAMS),
    "a part of it": ("llama", replacing(GenerationMixin, "_get_top_k_continuations", with_reversed_candidates), BEAMS),
    "a gather of beams": ("llama", replacing_gather_of_beams, BEAMS),
    "the draw": ("llama", replacing(torch, "multinomial", on_reversed_scores), {"do_sample": True}),
    "its softmax": ("llama", replacing(F, "softmax", on_reversed_scores), {"do_sample": True}),
    "the greedy choice": ("llama", replacing(torch, "argmax", on_reversed_scores), {}),
    "the beams' softmax": ("llama", replacing(F, "log_softmax", on_reversed_scores), BEAMS),
    "a helper of SDPA": ("t5", BIAS_HELPER, {}),
    "a processor's helper": (
        "t5",
        replacing(logits_process, "_get_generated_ngrams", lambda *_: list(range(250))),
        {"encoder_no_repeat_ngram_size": 2},
    ),
    "the inputs": ("llama", replacing(GenerationMixin, "prepare_inputs_for_generation", with_other_tokens), {}),
}


def results(model, options):
    torch.manual_seed(0)
    output = generate(model, **LOGITS, **options)
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("name", IN_GENERATE)
def test_generate_follows_a_replaced_function(device, name, calls_before, monkeypatch):
    model_type, install, options = IN_GENERATE[name]
    ours, stock = pair(device, model_type)
    if name == "experts" and (device == "cuda" or hasattr(stock, "_optimize_model_for_decode")):
        pytest.skip("its experts run as written in fp32, or on transformers' own batched function")
    before = results(stock, options)
    for _ in range(calls_before):
        results(ours, options)
        assert patch_report(ours).replayed
    with monkeypatch.context() as patch:
        install(patch)
        expected = results(stock, options)
        assert not torch.allclose(expected[1], before[1], atol=1e-2)
        for _ in range(2):
            torch.testing.assert_close(results(ours, options), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(results(ours, options), before, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("install", [TORCH_SDPA, TABLE_SDPA, LAYER_UPDATE], ids=["torch", "table", "cache"])
@pytest.mark.parametrize("model_type", ["llama", "t5"])
@torch.no_grad()
def test_a_replayed_forward_follows_a_replaced_function(device, model_type, install, monkeypatch):
    (ours, stock), inputs = pair(device, model_type), text(device)
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if model_type == "t5" else {}
    for _ in range(WARM_UP + 1):
        before = ours(**inputs)
    assert counts(ours).replayed
    install(monkeypatch)
    expected = stock(**inputs)
    assert not torch.allclose(expected.logits, before.logits, atol=1e-2)
    assert_same_output(ours(**inputs), expected, 1e-3)


@torch.no_grad()
def test_a_replayed_forward_follows_a_replaced_repeat_kv(device, monkeypatch):
    (ours, stock), inputs = pair(device), text(device)
    for _ in range(WARM_UP + 1):
        before = ours(**inputs)
    assert counts(ours).replayed
    replacing(sdpa_attention, "repeat_kv", halved)(monkeypatch)
    expected = stock(**inputs)
    assert not torch.allclose(expected.logits, before.logits, atol=1e-2)
    assert_same_output(ours(**inputs), expected, 1e-3)


@torch.no_grad()
def test_sparse_attention_gives_way_to_a_replaced_sdpa_and_says_so(monkeypatch):
    (ours, stock), inputs = pair("cpu"), text("cpu", padded=False)
    patch_model(ours, sparse_attention=SparseAttentionConfig(threshold=0, min_length=0))
    TORCH_SDPA(monkeypatch)
    assert_same_output(ours(**inputs), stock(**inputs))
    assert "its SDPA function has been replaced" in str(patch_report(ours))


def test_a_cache_whose_own_update_is_replaced(device):
    found = []
    for model in pair(device):
        generate(model)
        cache = transformers.DynamicCache(config=model.config)
        cache.layers[1].update = functools.partial(negated_from_the_twentieth_token, cache.layers[1].update)
        found.append(results(model, {"past_key_values": cache}))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_replaced_rule_for_accepting_drafts(device, monkeypatch):
    calls, (ours, stock) = [], pair(device)
    replacing(utils, "_speculative_sampling", lambda real, *a, **k: (calls.append(1), real(*a, **k))[1])(monkeypatch)
    ours.generate(text(device, rows=1)["input_ids"], max_new_tokens=4, do_sample=True, assistant_model=stock)
    assert calls and patch_report(ours).replay_reason == "the model has a decoding loop of its own"


def test_a_loop_that_passes_all_its_arguments_on_keeps_its_streamer(device):
    heard = []
    for model in pair(device):
        model.__class__ = type("Own", (type(model),), {"_sample": lambda *a, **k: GenerationMixin._sample(*a, **k)})
        generate(model, streamer=(listener := Listener()))
        heard.append(listener.heard)
    assert heard[0] == heard[1] and heard[0][-1] == "end"


def test_a_method_that_is_only_added_to_the_cache_costs_no_replay(device, monkeypatch):
    monkeypatch.setattr(cache_utils.DynamicCache, "get_usable_length", lambda *_: 0, raising=False)
    generate(ours := pair(device)[0])
    assert patch_report(ours).replayed

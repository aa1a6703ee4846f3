"""Models patched with sparse attention, against stock models whose attention is given the same blocks."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.masking_utils import sdpa_mask

from calls import LOGITS, kernels_of_a_step, recorded_steps
from fastpatch import SparseAttentionConfig, ops, patch_model, patch_report, unpatch_model
from fastpatch.generation.state import cache as static_cache
from support import HALVES, assert_as_accurate, launched_kernels, tiny

LENGTH = 700
CAPPED = SparseAttentionConfig(threshold=0.9, max_density=0.6, min_length=0)
pytestmark = [
    pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes"),
    pytest.mark.usefixtures("replay_on_cpu"),
]


def long_model(device, model_type="llama", dtype=torch.float32, **overrides):
    return tiny(model_type, device, dtype, max_position_embeddings=1024, **overrides)


def prompt(device, length=LENGTH, pad=150):
    tokens = torch.randint(10, 90, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) >= torch.tensor([[0], [pad]])
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def on_the_public_op(model, config):
    """Stock but for its attention function, which keeps no state."""

    def attend(module, q, k, v, mask, scaling, **_):
        key_mask = None if mask is None else mask[:, 0, -1]
        return ops.sparse_attention(q, k, v, config, scale=scaling, mask=key_mask).transpose(1, 2), None

    transformers.AttentionInterface.register("public_op", attend)
    transformers.AttentionMaskInterface.register("public_op", sdpa_mask)
    model.set_attn_implementation("public_op")
    return model


def pair(device, config=CAPPED, **options):
    ours = patch_model(long_model(device, **options), sparse_attention=config)
    return ours, on_the_public_op(long_model(device, **options), config)


def generate(model, inputs, new=12, **options):
    result = model.generate(**inputs, max_new_tokens=new, eos_token_id=None, do_sample=False, **LOGITS, **options)
    return result.sequences, result.logits


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 300}], ids=str)
def test_padded_generation_is_sparse_and_replays(device, model_type, options):
    ours, expected = pair(device, model_type=model_type)
    assert_close(*(generate(model, prompt(device), **options) for model in (ours, expected)))
    report = patch_report(ours)
    assert report.replayed, report.replay_reason
    assert 0.2 < report.decode_density <= 0.6 and report.decode_density < report.prefill_density < 1
    assert f"{report.decode_density:.2f} in decode" in str(report)


def test_beams_carry_their_summaries_past_the_end_of_a_block(device):
    """The newest two blocks are always kept, so only later do the summaries of generated tokens decide anything."""
    ours, expected = pair(device, SparseAttentionConfig(threshold=1, max_density=0.99, min_length=0))
    assert_close(*(generate(model, prompt(device, 180, 20), new=150, num_beams=2) for model in (ours, expected)))
    store = recorded_steps(ours)[0]._cache.adapters[0][0]
    assert_close(store.summaries[..., 3:40, :], store.keys[..., 24:320, :].unflatten(3, (-1, 8)).mean(4))


def test_plain_calls_across_min_length_and_a_larger_cache(device, monkeypatch):
    monkeypatch.setattr(static_cache, "LARGEST_GROWTH", 64)
    models = pair(device, SparseAttentionConfig(max_density=0.4, min_length=701))
    texts = [model.generate(**prompt(device, 695), max_new_tokens=20, eos_token_id=None) for model in models]
    report = patch_report(models[0])
    assert torch.equal(*texts) and report.replayed and "not others" not in report.replay_reason
    assert report.prefill_density is None and report.decode_density <= 0.4


@torch.no_grad()
def test_a_kept_cache_that_is_cropped_and_gets_a_second_turn(device):
    results = []
    for model in pair(device):
        cache = transformers.DynamicCache(config=model.config)
        generate(model, prompt(device), past_key_values=cache)
        cache.crop(-211)
        turn = prompt(device, 900)
        results.append(generate(model, turn, past_key_values=cache))
    assert_close(*results)


def test_a_static_cache_of_the_users(device):
    ours, expected = pair(device)
    inputs = prompt(device, pad=0)
    static = generate(ours, inputs, cache_implementation="static", disable_compile=True)
    assert_close(static, generate(expected, inputs))


@pytest.mark.parametrize("dtype", HALVES)
def test_threshold_zero_in_half_types(device, dtype):
    stock, inputs = long_model(device, dtype=dtype), prompt(device)
    ours = patch_model(copy.deepcopy(stock), sparse_attention=SparseAttentionConfig(threshold=0, min_length=0))
    with torch.no_grad():
        results = [model(**inputs).logits[:, 150:] for model in (ours, stock, copy.deepcopy(stock).float())]
    assert_as_accurate(*results, dtype)
    assert patch_report(ours).prefill_density == 1


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.tensor_cores
def test_the_kernels_run_in_prefill_and_in_the_graph(model_type):
    ours = pair("cuda", model_type=model_type, dtype=torch.float16)[0]
    with launched_kernels() as names:
        replayed = generate(ours, prompt("cuda"))
    assert {"score_prefill", "select_blocks"} <= set(names) and patch_report(ours).replayed
    names = kernels_of_a_step(ours)
    assert names.count("score_decode") == names.count("decode_attention") == 2 and "block_mean_pool" not in names
    eager = generate(patch_model(ours, sparse_attention=CAPPED, cuda_graphs=False), prompt("cuda"))
    errors = (torch.stack(replayed[1]) - torch.stack(eager[1])).norm(dim=-1) / torch.stack(eager[1]).norm(dim=-1)
    assert errors[:6].median() < 1e-2


def test_what_stays_dense(device):
    stock, inputs = long_model(device), prompt(device, pad=0)
    ours, expected = patch_model(copy.deepcopy(stock), sparse_attention=CAPPED), stock(**inputs).logits
    with torch.no_grad():
        assert not torch.allclose(ours(**inputs).logits, expected, atol=1e-2)
    assert patch_report(ours).prefill_density < 1
    assert_close(ours(**inputs).logits, expected)  # it needs gradients
    assert patch_report(ours).prefill_density is None
    with torch.no_grad():
        custom = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril(3)
        assert_close(*(model(inputs["input_ids"], custom).logits for model in (ours, stock)))
        assert "its last call had a mask" in str(patch_report(ours))
        assert_close(patch_model(ours, sparse_attention=True)(**inputs).logits, expected)
        assert_close(patch_model(patch_model(ours, sparse_attention=CAPPED))(**inputs).logits, expected)


def sparse_layers(model):
    return [entry.name for entry in patch_report(model).patched if "Sparse" in entry.reason]


def test_sliding_and_excluded_layers_are_left_out():
    gemma = patch_model(tiny("gemma3_text"), sparse_attention=True)
    full = [
        f"model.layers.{i}.self_attn" for i, kind in enumerate(gemma.config.layer_types) if kind == "full_attention"
    ]
    assert sparse_layers(gemma) == full and 0 < len(full) < len(gemma.config.layer_types)
    assert sparse_layers(patch_model(tiny("llama"), sparse_attention=True, exclude="*.0")) == [
        "model.layers.1.self_attn"
    ]


@pytest.mark.parametrize(
    ("model_type", "overrides", "options", "cause"),
    [
        ("t5", {}, {}, "not the self-attention of a causal|none is self-attention"),
        ("bloom", {}, {}, "none is self-attention"),
        ("mistral", {"sliding_window": 26}, {}, "sliding window"),
        ("llama", {}, {"kinds": "rms_norm"}, "not asked for"),
        ("llama", {"attn_implementation": "eager"}, {}, "uses eager attention"),
    ],
)
def test_a_model_with_no_layer_for_it_is_refused_and_left_alone(model_type, overrides, options, cause):
    model = tiny(model_type, **{name: value for name, value in overrides.items() if name != "attn_implementation"})
    if "attn_implementation" in overrides:
        model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match=f"^sparse_attention: expected .*({cause})"):
        patch_model(model, sparse_attention=True, **options)
    with pytest.raises(TypeError, match=r"^sparse_attention: expected True or"):
        patch_model(model, sparse_attention=0.5)
    assert not patch_report(model).patched


@torch.no_grad()
def test_copies_stay_sparse_and_unpatching_is_exact(device):
    stock, inputs = long_model(device), prompt(device)
    ours = patch_model(copy.deepcopy(stock), sparse_attention=CAPPED)
    with torch.inference_mode():
        expected = ours(**inputs).logits
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert patch_report(twin).prefill_density is None
        assert torch.equal(twin(**inputs).logits, expected)
    assert torch.equal(ours(**inputs).logits, expected)
    assert torch.equal(unpatch_model(ours)(**inputs).logits, stock(**inputs).logits)


@torch.no_grad()
def test_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        ours = patch_model(long_model(device), sparse_attention=SparseAttentionConfig(threshold=0, min_length=0))
        results = [model(**prompt(device, pad=0)).logits for model in (ours, long_model(device))]
    assert_as_accurate(*results, long_model(device)(**prompt(device, pad=0)).logits, torch.bfloat16)
    assert patch_report(ours).prefill_density == 1


def test_other_settings_on_the_inner_model_leave_no_stale_graph(device):
    ours, _ = pair(device, SparseAttentionConfig(threshold=0, min_length=0))
    generate(ours, prompt(device))
    patch_model(ours.model, sparse_attention=CAPPED)
    assert_close(*(generate(model, prompt(device)) for model in (ours, pair(device)[1])))
    assert patch_report(ours).replayed

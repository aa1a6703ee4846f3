"""A step of a new batch size or capacity follows a precedent, and is still right where the model branches on a size."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama

from calls import LOGITS, assert_same, generate, pair
from fastpatch import patch_report
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.step import Step
from fastpatch.ops.core.library import has_wgmma
from fastpatch.programs.decode.patterns import many_rows
from tape import as_torchs

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
ARCHITECTURES = {
    "llama": {"num_hidden_layers": 4},
    "phi3": {"num_hidden_layers": 3, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48},
    "mistral": {"num_hidden_layers": 3, "sliding_window": 40},
    "gemma3_text": {},
    "llama4_text": {"attention_chunk_size": 24},
    "qwen3_5_text": {},
    "t5": {},
    "bart": {},
}


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """Short texts then cross several capacities."""
    monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 16)


@pytest.fixture
def verified(monkeypatch):
    """The steps that have run as stock runs them, to be verified."""
    steps, verify = set(), Step.verify
    monkeypatch.setattr(Step, "verify", lambda step, *args, **kwargs: (steps.add(step), verify(step, *args, **kwargs)))
    return steps


def assert_same_on_a_random_batch(ours, stock, rows, length, new=5):
    tokens = torch.randint(10, 90, (rows, length), device=stock.device)
    mask = torch.arange(length, device=stock.device) >= torch.randint(1, length // 2, (rows, 1), device=stock.device)
    options = {"attention_mask": mask.long(), "max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
    results = [model.generate(tokens, **options, **LOGITS) for model in (ours, stock)]
    torch.testing.assert_close(*((x.sequences, x.logits) for x in results), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_random_shapes_get_stocks_logits(device, model_type, seed, verified):
    ours, stock = pair(device, model_type, **ARCHITECTURES[model_type])
    if model_type == "llama4_text" and device == "cuda":
        pytest.skip("its experts wait for the GPU in fp32")
    shapes = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(7):
        assert_same_on_a_random_batch(ours, stock, shapes.choice([1, 2, 3, 5, 18]), shapes.randint(4, 75))
    replay = patch_report(ours).replays["generate"]
    # On transformers 5.17, LongRoPE replaces a buffer when it switches, and a short call may end before it settles.
    assert replay.replayed >= (3 if model_type == "phi3" else 7) and replay.recordings > len(verified)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "llama"])
def test_the_checks_of_a_new_size_leave_a_cache_from_inference_mode_alone(device, model_type):
    ours, stock = pair(device, model_type)
    with torch.inference_mode():
        for rows, length in (2, 8), (2, 40), (20, 8):
            assert_same_on_a_random_batch(ours, stock, rows, length)
    assert patch_report(ours).replays["generate"].replayed == 3


def test_only_the_first_size_is_verified_on_real_steps(device, verified):
    ours, stock = pair(device, num_hidden_layers=4)
    for rows, length in (2, 8), (1, 8), (3, 20), (20, 8), (3, 40):
        assert_same_on_a_random_batch(ours, stock, rows, length)
    assert patch_report(ours).replay_reason == "4 steps were replayed"
    assert (len(verified), patch_report(ours).replays["generate"].recordings) == (1, 5)


def test_a_step_has_the_same_bits_whether_it_sets_the_precedent_or_follows_it(device):
    first, later = (pair(device, dtype=torch.bfloat16, num_hidden_layers=4)[0] for _ in range(2))
    generate(later, rows=20)
    torch.testing.assert_close(*(generate(x, rows=3, **LOGITS).logits for x in (first, later)), atol=0, rtol=0)


def test_code_that_only_a_larger_cache_leads_astray_is_found_out(device, monkeypatch):
    """It keeps the last 32 keys, which in a larger static cache are spare slots."""
    real = modeling_llama.eager_attention_forward

    def windowed(module, q, k, v, mask, *args, **kwargs):
        last = slice(-32 if q.shape[2] == 1 else None, None)
        return real(module, q, k[:, :, last], v[:, :, last], None if mask is None else mask[..., last], *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", as_torchs(windowed))
    ours, stock = pair(device, num_hidden_layers=4, attn_implementation="eager")
    assert_same_on_a_random_batch(ours, stock, 2, 8)
    assert patch_report(ours).replayed
    assert_same_on_a_random_batch(ours, stock, 2, 40)
    assert patch_report(ours).replay_reason == "a static cache changes its logits"


def test_a_kernel_that_only_more_rows_reach_is_checked_too(device, monkeypatch):
    ours, stock = pair(device, num_hidden_layers=4)
    assert_same(ours, stock)
    if device == "cuda" and not has_wgmma(0):
        pytest.skip("more rows reach the linear kernel only on Hopper")
    replace = many_rows._replace

    def without_residual(trace, nodes, products, residual, activation):
        return replace(trace, nodes, products, None, activation)

    monkeypatch.setattr(many_rows, "_replace", without_residual)
    assert_same(ours, stock, rows=20, new=30)
    assert "unfused" in patch_report(ours).replays["generate"].verdict


def test_threads_on_a_cold_model_follow_the_first_one(device, verified):
    ours = pair(device)[0]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda rows: generate(ours, rows=rows), range(2, 6)))
    assert patch_report(ours).replays["generate"].replayed == 4
    assert len(verified) < 4

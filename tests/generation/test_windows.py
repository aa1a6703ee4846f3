"""Sliding layers of a long text, whose static cache holds only the window."""

import pytest
import torch
import transformers

from calls import LOGITS, assert_same, assert_same_caches, cache_tensors, generate, pair, recorded_steps
from fastpatch import patch_report
from fastpatch.generation.state import cache as static_cache
from fastpatch.generation.state import window


@pytest.fixture(autouse=True)
def few_spare_slots(monkeypatch):
    monkeypatch.setattr(window, "FEWEST_SPARE_SLOTS", 4)
    monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 32)


def slots_of(model):
    adapters = [adapter for step in recorded_steps(model) for adapter, _ in step._cache.adapters]
    return {adapter.keys.shape[3] for adapter in adapters if isinstance(adapter, window.WindowKeys)}


@pytest.mark.parametrize(("model_type", "beams"), [("mistral", 1), ("gemma3_text", 2), ("gpt_oss", 1)])
def test_the_window_moves_and_the_text_outgrows_its_mask(device, model_type, beams):
    ours, stock = pair(device, model_type, sliding_window=12)  # which holds padding at first
    assert_same_caches(*assert_same(ours, stock, new=24, num_beams=beams))
    assert "not others" not in patch_report(ours).replay_reason and slots_of(ours) == {16}


def test_a_second_turn_on_a_kept_cache_with_windows(device):
    results = []
    for model in pair(device, "mistral"):
        cache = transformers.DynamicCache(config=model.config)
        text = generate(model, new=7, cut=5, past_key_values=cache)
        mask = torch.ones_like(text)
        mask[1, -3] = 0
        text = generate(model, input_ids=text, attention_mask=mask, past_key_values=cache)
        results.append((text, cache_tensors(cache)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_drafts_roll_back_across_a_move(device, monkeypatch):
    monkeypatch.setattr(window, "FEWEST_SPARE_SLOTS", 16)
    monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 128)
    models, text = pair(device, "mistral"), torch.arange(10, 50, device=device)[None]
    options = {"prompt_lookup_num_tokens": 5, "suppress_tokens": [*range(10), *range(18, 256)], "eos_token_id": None}
    results = [model.generate(text, max_new_tokens=50, **options, **LOGITS) for model in models]
    assert torch.equal(*(result.sequences for result in results))
    torch.testing.assert_close(*(result.logits for result in results), atol=1e-3, rtol=1e-3)
    assert_same_caches(*results)
    assert slots_of(models[0]) == {24}
    assert any(step.is_trusted and step.inputs.layout.width == 8 for step in recorded_steps(models[0]))


def test_a_mask_that_knows_no_window_is_caught_in_a_long_text(device):
    ours, _ = pair(device, dtype=torch.bfloat16, sliding_window=8)  # Llama's
    generate(ours)
    assert patch_report(ours).replay_reason == "a static cache changes its logits"

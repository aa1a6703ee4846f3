"""Prompt lookup and assistant models, against stock."""

import copy

import pytest
import torch
import transformers
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from calls import Listener, assert_same_caches, pair, recorded_steps
from fastpatch import patch_model, patch_report

OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
FEW_WORDS = {"suppress_tokens": list(range(24, 256))}  # so that the text repeats itself, and drafts are found


def run(model, **options):
    streamer, text = Listener(), torch.randint(3, 24, (1, 30), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1)
    options = {"max_new_tokens": 40, "eos_token_id": None, "streamer": streamer, **OUTPUTS, **options}
    return model.generate(text.to(model.device), **options), streamer.heard, torch.rand(3, device=model.device)


def assert_same_run(ours, stock, assistants=(None, None), **options):
    results = [
        run(model, assistant_model=assistant, **options)
        for model, assistant in zip((ours, stock), assistants, strict=True)
    ]
    assert results[0][1] == results[1][1]
    compared = [(result.sequences, result.scores, result.logits) for result, _, _ in results]
    torch.testing.assert_close(*compared, atol=1e-3, rtol=1e-3)
    assert_same_caches(results[0][0], results[1][0])
    return results[1][0].sequences


def always_draft(monkeypatch, length):
    def propose(_, text, **__):
        return torch.cat([text, text[:, :length]], 1), None

    monkeypatch.setattr(PromptLookupCandidateGenerator, "get_candidates", propose)


def checks_drafts(model):
    return any(step.is_trusted and step.inputs.layout.width > 1 for step in recorded_steps(model))


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("t5", {}), ("mistral", {"sliding_window": 50})])
@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=str)
def test_prompt_lookup(device, model_type, overrides, options):
    ours, stock = pair(device, model_type, **overrides)
    assert_same_run(ours, stock, prompt_lookup_num_tokens=5, **FEW_WORDS, **options)
    assert checks_drafts(ours) and patch_report(ours).replayed


LONGROPE = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 50}
LONGROPE |= {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 50}),
        ("llama", {"rope_parameters": LONGROPE}),
        pytest.param(
            "gemma3_text",
            {
                "rope_parameters": {"full_attention": LONGROPE, "sliding_attention": {"rope_type": "default"}},
                "layer_types": ["full_attention"] * 2,
            },
            marks=pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="stock raises"),
        ),
    ],
)
def test_a_drafts_padding_does_not_rescale_rope(device, model_type, overrides, monkeypatch):
    ours, stock = pair(device, model_type, **copy.deepcopy(overrides))
    always_draft(monkeypatch, 1)
    assert_same_run(ours, stock, prompt_lookup_num_tokens=3)
    assert patch_report(ours).replayed


def test_prompt_lookup_without_processors_runs_ahead_and_stops_where_stock_does(device):
    ours, stock = pair(device)
    for model in ours, stock:
        model.lm_head.weight.data[40:] = 0
    text = assert_same_run(ours, stock, prompt_lookup_num_tokens=3)
    assert checks_drafts(ours)
    for index in (-1, -7, -20):
        assert_same_run(ours, stock, prompt_lookup_num_tokens=3, eos_token_id=int(text[0, index]))


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("draft_lengths", [[0], [1, 0]], ids=str)
def test_both_steps_are_recorded_though_no_draft_turns_up(device, model_type, draft_lengths, monkeypatch):
    ours, stock = pair(device, model_type)
    for length in draft_lengths:
        always_draft(monkeypatch, length)
        assert_same_run(ours, stock, prompt_lookup_num_tokens=3)
    assert sorted(step.inputs.layout.width for step in recorded_steps(ours) if step.is_trusted) == [1, 8]


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=str)
def test_an_assistant_that_is_often_right(device, model_type, options):
    ours, stock = pair(device, model_type)
    assistant = copy.deepcopy(stock)
    assistant.lm_head.weight.data.mul_(1 + 0.3 * torch.randn_like(assistant.lm_head.weight))
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    assistants = patch_model(copy.deepcopy(assistant)), assistant
    assert_same_run(ours, stock, assistants, **options)
    assert checks_drafts(ours) and patch_report(assistants[0]).replays["generate"].replayed


def test_recurrent_state_leaves_drafts_to_transformers(device):
    ours, stock = pair(device, "lfm2")
    torch.testing.assert_close(*(run(model, prompt_lookup_num_tokens=3)[0].sequences for model in (ours, stock)))
    assert "cannot be rolled back" in patch_report(ours).replay_reason


@pytest.mark.parametrize("model_type", ["llama", "roformer"])
def test_a_model_whose_tokens_see_later_ones_does_not_see_a_drafts_padding(device, model_type, monkeypatch):
    """RoFormer is one on transformers 5.17."""
    ours, stock = pair(device, model_type)
    if model_type == "llama":
        ours.config.is_causal = stock.config.is_causal = False
    always_draft(monkeypatch, 3)
    for _ in range(2):
        assert_same_run(ours, stock, prompt_lookup_num_tokens=3, max_new_tokens=12)
    assert patch_report(ours).replayed

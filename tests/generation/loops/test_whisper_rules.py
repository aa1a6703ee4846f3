"""Whisper's own generate, with its timestamp rules, no-speech detection and fallback, on our loops."""

import copy
from unittest import mock

import pytest
import torch
import transformers as T

from fastpatch import patch_model, patch_report
from fastpatch.generation.loops import equivalents


def tiny_whisper(device):
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 120, "num_mel_bins": 8}
    tokens = {"eos_token_id": 60, "pad_token_id": 60, "bos_token_id": 60, "decoder_start_token_id": 61}
    config = T.WhisperConfig(**sizes, **tokens, max_source_positions=50, max_target_positions=48, init_std=0.4)
    model = T.WhisperForConditionalGeneration(config).eval().to(device)
    model.generation_config = T.GenerationConfig(**tokens, suppress_tokens=[1, 2, 61], begin_suppress_tokens=[3, 60])
    model.generation_config.no_timestamps_token_id, model.generation_config.max_initial_timestamp_index = 68, 5
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"temperature": (0.0, 0.8), "logprob_threshold": -1.0, "no_speech_threshold": 0.002}],
    ids=["greedy", "beams", "fallback"],
)
def test_long_audio_with_timestamps(device, options):
    stock, audio = tiny_whisper(device), torch.randn(2, 8, 170, device=device)
    options = options | {"attention_mask": torch.ones(2, 170, device=device, dtype=torch.long), "max_new_tokens": 8}

    def transcribe(model):
        torch.manual_seed(1)
        return model.generate(audio, return_timestamps=True, **options).tolist()

    with mock.patch.object(equivalents, "constrain_timestamps", wraps=equivalents.constrain_timestamps) as rules:
        assert transcribe(patch_model(copy.deepcopy(stock))) == transcribe(stock)
    assert rules.call_count


@pytest.mark.parametrize("beams", [1, 2])
def test_word_timestamps_replay(device, beams):
    stock, audio = tiny_whisper(device), torch.randn(2, 8, 170, device=device)
    stock.generation_config.alignment_heads = [[0, 1], [0, 0]]
    ours, mask = patch_model(copy.deepcopy(stock)), torch.ones(2, 170, device=device, dtype=torch.long)
    options = {"return_timestamps": True, "return_token_timestamps": True, "num_beams": beams, "max_new_tokens": 8}
    found, expected = (model.generate(audio, attention_mask=mask, **options) for model in (ours, stock))
    assert all(torch.equal(found[name], expected[name]) for name in ("sequences", "token_timestamps"))
    assert found["token_timestamps"].any() and patch_report(ours).replayed

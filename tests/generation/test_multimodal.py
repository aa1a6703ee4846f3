"""Models that also take images or sound, whose inputs and caches differ from a text model's."""

import copy

import pytest
import torch
import transformers

from calls import LOGITS, assert_same_caches
from fastpatch import patch_model, patch_report

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 128, "pad_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}


def pair(auto_class, config, device):
    stock = auto_class.from_config(config).eval().to(device)
    for parameter in stock.parameters():
        parameter.data.add_(torch.randn_like(parameter) * parameter.shape[-1] ** -0.5)
    stock.generation_config.update(eos_token_id=None, pad_token_id=0, decoder_start_token_id=1)
    return patch_model(copy.deepcopy(stock)), stock


def reason_after_comparing(ours, stock, **inputs):
    inputs = {name: x.to(stock.device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    results = [model.generate(**inputs, max_new_tokens=9, **LOGITS) for model in (ours, stock)]
    torch.testing.assert_close(*((result.sequences, result.logits) for result in results), atol=1e-3, rtol=1e-3)
    assert_same_caches(*results)
    return patch_report(ours).replay_reason


def test_positions_on_three_axes_with_images_of_other_sizes(device):
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"num_hidden_layers": 2, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64, "num_heads": 2},
        image_token_id=120,
        vision_start_token_id=121,
    )
    models, reasons = pair(transformers.AutoModelForImageTextToText, config, device), []
    for side in (4, 8):
        text = torch.tensor([[5, 6, 121, *[120] * (side**2 // 4), 122, 7, 8]])
        images = {"pixel_values": torch.randn(side**2, 1176), "image_grid_thw": torch.tensor([[1, side, side]])}
        reasons.append(reason_after_comparing(*models, input_ids=text, mm_token_type_ids=(text == 120).int(), **images))
    assert reasons == ["6 steps were replayed", "8 steps were replayed"]


def test_a_vision_encoder_with_a_text_decoder(device):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION, num_attention_heads=2),
        transformers.GPT2Config(n_embd=64, n_head=2, n_layer=2, vocab_size=128),
    )
    models = pair(transformers.AutoModelForImageTextToText, config, device)
    assert (
        reason_after_comparing(*models, pixel_values=torch.randn(2, 3, 28, 28), num_beams=2) == "6 steps were replayed"
    )


def test_cross_attention_layers_among_the_others_with_a_mask_that_grows(device):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    vision = VISION | {
        "attention_heads": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 64,
    }
    text = TEXT | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "cross_attention_layers": [1],
        "rope_parameters": rope,
    }
    config = transformers.MllamaConfig(vision_config=vision, text_config=text, image_token_index=120)
    ours, stock = pair(transformers.AutoModelForImageTextToText, config, device)
    inputs = {
        "input_ids": torch.tensor([[120, 5, 6, 7]]),
        "pixel_values": torch.randn(1, 1, 4, 3, 28, 28),
        "aspect_ratio_ids": torch.tensor([[6]]),
        "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
        "cross_attention_mask": torch.ones(1, 4, 1, 4, dtype=torch.long),
    }
    assert reason_after_comparing(ours, stock, **inputs) == "6 steps were replayed"


@pytest.mark.parametrize("family", ["Llava", "Gemma3"])
def test_equal_texts_with_other_images_decode_on_pages(device, steps, family):
    text = TEXT | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32}
    parts = {"vision_config": VISION | {"num_attention_heads": 2}, "text_config": text, "image_token_index": 120}
    config = getattr(transformers, f"{family}Config")(**parts, mm_tokens_per_image=4, image_seq_length=4)
    ours, stock = pair(transformers.AutoModelForImageTextToText, config, device)
    tokens = torch.tensor([[5, *[120] * 4, 7, 8]] * 2, device=device)
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 28, 28, device=device), "max_new_tokens": 6}
    inputs |= {"token_type_ids": (tokens == 120).long()} if family == "Gemma3" else {}
    found, expected = ours.generate(**inputs), stock.generate(**inputs, **LOGITS)
    assert torch.equal(found, expected.sequences) and not torch.allclose(*expected.logits[1], atol=1e-2)
    torch.testing.assert_close(steps.logits, list(expected.logits[1:]), atol=1e-3, rtol=1e-3)

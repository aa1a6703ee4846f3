"""Pretrained models, loaded and called as their cards do, give stock's text while their steps replay."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from scipy.io import wavfile

from fastpatch import patch_model, patch_report
from support import pretrained

pytestmark = pytest.mark.hub
ROOT = Path(__file__).parents[2]


def load(auto_class, name, device):
    stock = auto_class.from_pretrained(pretrained(name), dtype=torch.float32, device_map=device, use_kernels=False)
    return patch_model(copy.deepcopy(stock)), stock


def assert_replayed(model):
    report = patch_report(model)
    assert report.replayed and "not others" not in report.replay_reason, report.replay_reason


@pytest.mark.parametrize(
    ("repeats", "options"), [(1, {}), (1, {"num_beams": 2}), (7, {})], ids=["short", "beams", "long"]
)
def test_whisper_transcribes_with_timestamps_through_the_pipeline(device, repeats, options):
    name = "openai/whisper-tiny"
    models, parts = (
        load(transformers.AutoModelForSpeechSeq2Seq, name, device),
        transformers.AutoProcessor.from_pretrained(pretrained(name)),
    )
    audio = (torch.tensor(wavfile.read(ROOT / "examples" / "speech.wav")[1]) / 2**15).repeat(repeats).numpy()
    assert (len(audio) > 30 * 16000) == (repeats > 1)
    ours, stock = (
        transformers.pipeline(
            "automatic-speech-recognition",
            model,
            tokenizer=parts.tokenizer,
            feature_extractor=parts.feature_extractor,
            device=device,
        )(audio, return_timestamps=True, generate_kwargs={"language": "en", "num_beams": 1} | options)
        for model in models
    )
    assert ours == stock and ours["chunks"][0]["timestamp"][1] > 0
    assert "going to the park with our friends" in ours["text"]
    assert_replayed(models[0])


@pytest.mark.large
def test_bart_summarises(device):
    name = "facebook/bart-large-cnn"
    models = load(transformers.AutoModelForSeq2SeqLM, name, device)
    article = (ROOT / "LICENSE").read_text(encoding="utf-8")
    inputs = transformers.AutoTokenizer.from_pretrained(pretrained(name))(article, return_tensors="pt").to(device)
    assert torch.equal(*(model.generate(**inputs) for model in models))
    assert_replayed(models[0])


@pytest.mark.large
def test_smolvlm_describes_an_image(device):
    image_module, name = pytest.importorskip("PIL.Image"), "HuggingFaceTB/SmolVLM-256M-Instruct"
    models = load(transformers.AutoModelForImageTextToText, name, device)
    processor = transformers.AutoProcessor.from_pretrained(pretrained(name), do_image_splitting=False)
    image = image_module.new("RGB", (256, 256), "white")
    image.paste("red", (64, 64, 192, 192))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt").to(device)
    ours, stock = (processor.batch_decode(model.generate(**inputs, max_new_tokens=24))[0] for model in models)
    assert ours == stock and "rectangular" in ours
    assert_replayed(models[0])

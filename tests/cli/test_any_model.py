"""The commands on models of pictures and sound, on adapters, and in 4 bits."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from scipy.io import wavfile

from fastpatch.cli import main, media
from fastpatch.ops.norm.variants import torch_like_layer_norm
from support import pretrained, tiny, word_tokenizer

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION, TEXT = SMALL | {"image_size": 16, "patch_size": 4}, SMALL | {"vocab_size": 256}
WHISPER_PART = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
SHORT = "--prompt-tokens=8", "--new-tokens=8"
FOUR = "--max-new-tokens=4", "--device=cpu"
PROMPT = "w10 w20 w30"
CHAT_TEMPLATE = """{% for turn in messages %}w5 {% for x in turn.content %}{{ x.text if x.type == 'text' else 'w255' }}
{% endfor %}{% endfor %}w6"""


def pictures():
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})


def llava():
    vision, text = transformers.CLIPVisionConfig(**VISION), transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=255)
    options = {"patch_size": 4, "image_token": "w255", "chat_template": CHAT_TEMPLATE}
    processor = transformers.LlavaProcessor(pictures(), word_tokenizer(), **options)
    processor.tokenizer.add_special_tokens({"additional_special_tokens": ["w255"]})
    return transformers.LlavaForConditionalGeneration(config), processor


def whisper():
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in WHISPER_PART.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(
        vocab_size=256,
        d_model=64,
        max_source_positions=50,
        begin_suppress_tokens=None,
        suppress_tokens=[2, 3],
        **sizes,
        **tokens,
    )
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    return transformers.WhisperForConditionalGeneration(config), features, word_tokenizer()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION))
    saved = {"vit": (vit, pictures()), "bare vit": (vit,), "llava": llava(), "whisper": whisper()}
    saved["clip"] = clip, transformers.CLIPProcessor(pictures(), word_tokenizer())
    saved["bare llava"] = saved["llava"][0], word_tokenizer()
    saved["llama"] = tiny("llama", num_hidden_layers=1), word_tokenizer()
    for name, parts in saved.items():
        for part in parts:
            part.save_pretrained(root / name)
    for name, auto, task, options in (
        ("lora", transformers.AutoModelForCausalLM, "CAUSAL_LM", {}),
        ("reranker", transformers.AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 1}),
    ):
        lora = peft.LoraConfig(task_type=task, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        peft.get_peft_model(auto.from_pretrained(root / "llama", **options), lora).save_pretrained(root / name)
    (root / "orphan").mkdir()
    orphan = json.loads((root / "lora/adapter_config.json").read_text()) | {"base_model_name_or_path": "./gone"}
    (root / "orphan/adapter_config.json").write_text(json.dumps(orphan))
    media.picture(None).resize((40, 30)).save(root / "picture.png")
    wavfile.write(root / "sound.wav", 16000, media.sound(None, 16000)[:8000])
    return root


@pytest.mark.parametrize(
    ("name", "flags", "description"),
    [
        ("vit", ["--image=picture.png"], "a picture of 40 x 30"),
        ("bare vit", [], "random pixel_values of 3 x 16 x 16"),
        ("whisper", [], "1.0 s of sound"),
        ("llava", [], "a picture of 448 x 448 and text, 22 tokens in all"),
        ("bare llava", [], "57 tokens"),
        ("clip", [], "a picture of 448 x 448 and text, 4 tokens in all"),
        ("reranker", [], "57 tokens"),
    ],
)
def test_verify(run, device, name, flags, description):
    result = run("verify", name, *flags, "--device", device, "--json")
    assert result["passed"] and result["input"] == description
    assert result["generated_alike"] == (32 if "llava" in name or name == "whisper" else None)


def test_verify_runs_the_vision_tower(run, monkeypatch):
    def wrong(x, *rest):
        return torch_like_layer_norm(x, *rest) * (1.2 if x.shape[1] == 17 else 1)  # the patches, and the class token

    monkeypatch.setattr("fastpatch.patching.rules.norm.torch_like_layer_norm", wrong)
    assert "FAILED, first at model.vision_tower." in run("verify", "llava", status=1)


@pytest.mark.parametrize(
    ("name", "flags", "call", "description"),
    [
        ("vit", ["--dtype=bfloat16"], "forward", "a picture of 448 x 448"),
        ("whisper", ["--random-weights"], "generate", "random input_features of 80 x 100"),
        ("llava", [], "generate", "8 tokens"),
        ("llava", ["--image=picture.png"], "generate", "a picture of 40 x 30 and text, 22 tokens in all"),
        ("reranker", ["--random-weights"], "forward", "8 tokens"),
    ],
)
def test_bench(run, device, replay_on_cpu, name, flags, call, description):
    result = run("bench", name, *flags, *SHORT, "--batch=2", "--device", device, "--json")
    assert (result["call"], result["input"]) == (call, description) and result["limit"]["weight_bytes"] > 0
    assert result["replayed"], result["replay_reason"]


@pytest.mark.parametrize("name", ["whisper", "lora"])
def test_bench_times_calls_that_replay_every_step(run, replay_on_cpu, name):
    assert run("bench", name, *SHORT, "--device=cpu", "--json")["replay_reason"] == "7 steps were replayed"


def test_bench_times_forwards_after_their_recording(run, replay_on_cpu):
    result = run("bench", "vit", "--device=cpu", "--json")
    assert result["replayed"] and result["replay_reason"] == "4 of 25 calls replayed"  # the last alone is timed


@pytest.mark.parametrize(
    ("name", "flags"),
    [("llama", []), ("lora", []), ("reranker", ["--random-weights"]), ("vit", []), ("whisper", []), ("clip", [])],
)
def test_bench_times_a_training_step(run, device, replay_on_cpu, name, flags):
    result = run("bench", name, "--train", *flags, "--prompt-tokens=8", "--batch=2", "--device", device, "--json")
    assert (result["call"], result["new_tokens"], result["stock"]["forward_ms"]) == ("training", None, None)
    assert result["patched"]["step_ms"] > 0
    assert result["replayed"] or name == "whisper", result["replay_reason"]  # whose LayerDrop draws on the host


def test_a_training_step_has_thrice_a_forwards_products(run):
    forward, step = (run("bench", "vit", *x, "--device=cpu", "--json")["limit"]["flops"] for x in ([], ["--train"]))
    assert 2.5 < step / forward <= 3.1


@pytest.mark.hub
def test_generate_in_a_language(run):
    name, sound = pretrained("openai/whisper-tiny"), Path(__file__).parents[2] / "examples/speech.wav"
    model, processor = (
        auto.from_pretrained(name) for auto in (transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor)
    )
    inputs = processor(media.sound(sound, 16000), sampling_rate=16000, return_tensors="pt")
    texts = {
        x: processor.decode(model.generate(**inputs, language=x, max_new_tokens=4)[0], skip_special_tokens=True)
        for x in ("en", "japanese")
    }
    assert (
        run("generate", name, "--audio", sound, "--language=japanese", "--temperature=0", *FOUR)
        == texts["japanese"] + "\n"
        != texts["en"] + "\n"
    )
    assert "Unsupported language: elvish" in run(
        "generate", name, "--audio", sound, "--language=elvish", *FOUR, status=main.MISTAKE
    )


def text_of(tokens):
    return word_tokenizer().decode(tokens, skip_special_tokens=True)


def test_generate_from_a_picture(run):
    model, processor = transformers.AutoModelForImageTextToText.from_pretrained("llava"), llava()[1]
    inputs = processor(Image.open("picture.png"), f"w5 w255 {PROMPT} w6", return_tensors="pt")
    expected = text_of(model.generate(**inputs, max_new_tokens=4)[0, -4:])
    assert run("generate", "llava", PROMPT, "--image=picture.png", *FOUR).strip() == expected != ""
    result = run("generate", "llava", PROMPT, "--image=picture.png", "--system=w7 w8", *FOUR, "--json")
    assert result["prompt_tokens"] == inputs.input_ids.shape[1] + 3


def test_generate_from_a_sound(run):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("whisper")
    inputs = whisper()[1](wavfile.read("sound.wav")[1], sampling_rate=16000, return_tensors="pt")
    expected = text_of(model.generate(**inputs, max_new_tokens=4)[0])
    assert run("generate", "whisper", "--audio=sound.wav", *FOUR).strip() == expected


@pytest.mark.parametrize(("dtype", "zero", "unit"), [(np.uint8, 128, 127), (np.int16, 0, 32767), (np.float32, 0, 1)])
def test_a_sound_is_mixed_scaled_and_resampled(tmp_path, dtype, zero, unit):
    def tone(rate):
        return 0.5 * np.sin(600 * np.arange(rate // 10) / rate)

    wavfile.write(tmp_path / "x.wav", 44100, (zero + unit * np.stack([tone(44100)] * 2, 1)).astype(dtype))
    np.testing.assert_allclose(media.sound(tmp_path / "x.wav", 16000)[50:-50], tone(16000)[50:-50], atol=0.01)


def test_an_adapter_runs_on_its_base(run):
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("llama"), "lora")
    expected = text_of(model.generate(torch.tensor([[10, 20, 30]]), max_new_tokens=4)[0, 3:])
    texts = [run("generate", name, PROMPT, *FOUR, "--json")["text"] for name in ("lora", "llama")]
    assert texts[0] == expected != texts[1]
    assert run("inspect", "reranker").startswith("LlamaForSequenceClassification (LORA adapter)\n")


def test_four_bits(run, device, monkeypatch):
    # On some CPUs bitsandbytes repacks the weights, and computes in bf16.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    flags = "--load-in-4bit", "--device", device, "--json"
    result = run("verify", "lora", *flags)
    assert result["passed"] and result["stock_error"] < 1e-5  # so the reference has the same, dequantised, weights
    plain = run("bench", "reranker", *SHORT, "--device", device, "--json")["limit"]
    packed = run("bench", "reranker", *SHORT, *flags)["limit"]
    assert packed["flops"] == plain["flops"] and 1 / 8 < packed["weight_bytes"] / plain["weight_bytes"] < 1 / 4
    assert run("bench", "reranker", *SHORT, "--random-weights", *flags)["limit"]["flops"] == plain["flops"]
    assert run("inspect", "lora", "--load-in-4bit").startswith("LlamaForCausalLM (4-bit, LORA adapter)\n")


def test_a_missing_library_is_named(run, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_vision_available", lambda: False)
    assert "pip install pillow" in run("verify", "vit", "--image=picture.png", status=main.MISTAKE)
    assert run("verify", "vit", "--json")["input"].startswith("random pixel_values")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "vit", "--image=picture.png"], "got a ViTForImageClassification; try verify or bench"),
        (["generate", "whisper", "w1"], "expected --audio"),
        (["generate", "whisper", "w1", "--audio=sound.wav"], "expected no prompt"),
        (["verify", "whisper", "--audio=picture.png"], "cannot read 'picture.png' as a WAV file"),
        (["verify", "vit", "--image=sound.wav"], "--image: cannot identify image file"),
        (["verify", "vit", "--image=gone.png"], "No such file or directory"),
        (["verify", "bare vit", "--image=picture.png"], "it has no preprocessor_config.json"),
        (["inspect", "orphan"], "its base model './gone': there is no such folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line(run, arguments, message):
    last = run(*arguments, status=main.MISTAKE).splitlines()[-1]
    assert last.startswith("fastpatch") and message in last

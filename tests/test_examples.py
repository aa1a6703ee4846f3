"""The examples, run as a user runs them, and a pretrained model on the kernels."""

import math
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fastpatch
import other_models
import support

pytestmark = pytest.mark.hub

EXAMPLES = Path(__file__).parents[1] / "examples"
T5, CHAT = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def launch(script, *arguments, launcher=()):
    # One thread, as other workers hold the other cores.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, EXAMPLES / script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, which saves importing torch and transformers again."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def one_call_each(run, monkeypatch):
    """Where a call takes seconds, the first is timed and not repeated. The T5 and chat examples keep their repeats."""

    def timed(generate, runs):
        start = time.perf_counter()
        return generate(), 1000 * (time.perf_counter() - start)

    if not torch.cuda.is_available():
        monkeypatch.setattr("common.timed", timed)


def assert_compared(output, answer):
    backend, patched = re.search(r"fastpatch: backend (\w+).*?modules: (\d+) patched", output, re.DOTALL).groups()
    assert int(patched) > 0
    assert backend == ("cuda" if torch.cuda.is_available() else "torch")
    labels, times, texts = zip(*re.findall(r"^(\w+) +([\d.]+) ms  (.*)$", output, re.MULTILINE), strict=True)
    assert labels == ("stock", "patched")
    assert min(map(float, times)) > 0
    assert texts[0] == texts[1]
    assert answer in texts[1]


def test_t5_example_prints_no_warning():
    """transformers imports torchao if it is installed, as for other tests, and that prints warnings of its own."""
    without_torchao = (
        "import os, runpy, sys; sys.modules['torchao'] = None; del sys.argv[0]; "
        "sys.path[0] = os.path.dirname(sys.argv[0]); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    result = launch("translate.py", support.pretrained(T5), launcher=("-c", without_torchao))
    assert_compared(result.stdout, "Das Haus ist wunderbar")
    assert not [line for line in result.stderr.splitlines() if line.strip() and "Loading weights" not in line]


@pytest.mark.usefixtures("one_call_each")
def test_transcription_example_on_a_stereo_recording(run, tmp_path):
    samples = resample_poly(wavfile.read(EXAMPLES / "speech.wav")[1], 441, 160).astype("float32") / 2**15
    wavfile.write(tmp_path / "stereo.wav", 44100, samples[:, None].repeat(2, 1))
    output = run("transcribe.py", support.pretrained("openai/whisper-tiny"), f"--audio={tmp_path / 'stereo.wav'}")
    assert_compared(output, "going to the park with our friends")


def test_chat_example(run):
    assert_compared(run("chat.py", support.pretrained(CHAT)), "Paris")


def test_embedding_example(run):
    assert_compared(run("embed.py", support.pretrained("sentence-transformers/all-MiniLM-L6-v2")), "loaf")


@pytest.mark.usefixtures("one_call_each")
def test_long_document_example(run):
    output = run("long_document.py", support.pretrained(CHAT))
    assert_compared(output, "48213")
    assert float(re.search(r"([\d.]+) in prefill", output)[1]) < 0.8


@pytest.mark.usefixtures("one_call_each")
def test_text_to_image_example(run, tmp_path):
    other_models.stable_diffusion().save_pretrained(tmp_path)
    assert_compared(run("text_to_image.py", str(tmp_path), "--steps=2", f"--output={tmp_path}/a.png"), "32 x 32")
    assert len(Image.open(tmp_path / "a.png").getcolors(1024)) > 100


def test_finetuning_example_under_accelerate_launch(tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--num_processes=1"]
    arguments = support.pretrained(T5), "--steps=4", f"--output={tmp_path}"
    output = launch("finetune.py", *arguments, launcher=launcher).stdout
    before, after = map(float, re.search(r"held-out loss: (\S+) -> (\S+)", output).groups())
    assert after < 0.9 * before
    assert "runs as FastLossHead" in output
    saved, start = (AutoModelForSeq2SeqLM.from_pretrained(name) for name in (tmp_path, support.pretrained(T5)))
    assert 0 < support.error(saved.lm_head.weight, start.lm_head.weight) < 0.01


def test_modules_example(run):
    output = run("modules.py", support.pretrained(T5))
    rows = re.findall(r"^(\w+)\(.*\): \[(.*)\] -> \[(.*)\], relative difference (\S+)$", output, re.MULTILINE)
    names, inputs, outputs, differences = zip(*rows, strict=True)
    assert names == ("FastT5LayerNorm", "FastRMSNorm", "BlockMeanPool")
    assert all(float(difference) < 1e-6 for difference in differences)
    batch, length, heads, size = map(int, inputs[-1].split(","))
    assert outputs == (*inputs[:2], f"{batch}, {heads}, {math.ceil(length / 8)}, {size}")


@pytest.mark.parametrize("name", ["nobody/no-such-model", str(EXAMPLES)], ids=["unknown", "folder without a model"])
def test_a_bad_model_name_is_explained(run, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit) as stop:
        run("translate.py", name)
    assert f"expected the hub name or folder of a model for AutoModelForSeq2SeqLM, got {name!r}" in stop.value.code


@pytest.mark.gpu
def test_pretrained_t5_generates_on_our_kernels():
    model = AutoModelForSeq2SeqLM.from_pretrained(support.pretrained(T5), dtype=torch.float32, use_kernels=False).cuda()
    tokenizer = AutoTokenizer.from_pretrained(support.pretrained(T5))
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt").to("cuda")

    def generate():
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0], skip_special_tokens=True)

    stock = generate()
    fastpatch.patch_model(model, strict=True)
    with support.launched_kernels() as kernels:
        patched = generate()
    assert patched == stock
    assert "Haus" in patched
    assert "norm" in kernels
    assert fastpatch.patch_report(model).backend == "cuda"

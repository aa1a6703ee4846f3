"""The fastpatch command, on small models in folders."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

import fastpatch
from fastpatch.cli import bench, doctor, generate, inputs, main, timing
from fastpatch.cli.mistakes import within_memory
from fastpatch.ops.core import library
from fastpatch.ops.norm.variants import normalize
from support import tiny, word_tokenizer

PROMPT = "w10 w20 w30 w40"
TEXT = " ".join(f"w{index}" for index in range(10, 60))
CHAT_TEMPLATE = """{% for turn in messages %}{{ 'w5' if turn.role == 'user' else 'w4' }} {{ turn.content }} {% endfor %}
{% if add_generation_prompt %}w6{% endif %}"""
TEMPLATES = {
    "chat": CHAT_TEMPLATE,
    "deaf chat": "{{ messages[-1].content }}",
    "strict chat": "{{ raise_exception('System role not supported') if messages | length > 1 }}",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    models = {"llama": tiny("llama"), "t5": tiny("t5"), "beams": tiny("t5")} | dict.fromkeys(TEMPLATES, tiny("llama"))
    models["beams"].generation_config.num_beams = 2
    models["classifier"] = transformers.BertForSequenceClassification(tiny("bert", is_decoder=False).config)
    for name, model in models.items():
        model.save_pretrained(root / name)
        tokenizer = word_tokenizer()
        tokenizer.chat_template = TEMPLATES.get(name)
        tokenizer.save_pretrained(root / name)
    models["llama"].config.save_pretrained(root / "config only")
    word_tokenizer().save_pretrained(root / "cut short")
    models["llama"].save_pretrained(root / "cut short")
    os.truncate(root / "cut short/model.safetensors", 1000)
    tiny("llama", vocab_size=220).save_pretrained(root / "small vocabulary")
    word_tokenizer().save_pretrained(root / "small vocabulary")
    for name in ("trained/checkpoint-500", "trained/checkpoint-1000", "trained/checkpoint-best", "exports/final"):
        models["llama"].config.save_pretrained(root / name)
    (root / "diffusion").mkdir()
    (root / "diffusion/model_index.json").write_text("{}")
    (root / "own code").mkdir()
    (root / "own code/config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (root / "latin-1.txt").write_bytes("café au lait".encode("latin-1"))
    return root


@pytest.mark.parametrize("name", ["llama", "chat", "t5", "beams"])
def test_generate_gives_stocks_text(run, device, name):
    stock, tokenizer = tiny("t5" if name in ("t5", "beams") else "llama", device), word_tokenizer()
    ids = tokenizer(f"w5 {PROMPT} w6" if name == "chat" else PROMPT, return_tensors="pt").input_ids.to(device)
    tokens = stock.generate(ids, max_new_tokens=6, num_beams=2 if name == "beams" else 1)[0, -6:]
    arguments = "generate", name, "--max-new-tokens", 6, PROMPT, "--device", device
    result = run(*arguments, "--json")
    assert result["text"] == tokenizer.decode(tokens, skip_special_tokens=True) != ""
    assert (result["prompt_tokens"], result["new_tokens"]) == (ids.shape[1], 6)
    assert run(*arguments) == result["text"] + "\n"


@pytest.mark.parametrize("temperature", [0, 0.7, 3])
def test_generate_at_a_temperature_with_a_system_message(run, temperature):
    stock, tokenizer = tiny("llama"), word_tokenizer()
    ids = tokenizer(f"w4 w77 w88 w5 {PROMPT} w6", return_tensors="pt").input_ids
    options = {"do_sample": True, "temperature": float(temperature)} if temperature else {}
    torch.manual_seed(1)
    expected = tokenizer.decode(stock.generate(ids, max_new_tokens=6, **options)[0, -6:], skip_special_tokens=True)
    torch.manual_seed(1)
    chosen = f"--temperature={temperature}", "--system", "w77 w88", "--max-new-tokens=6", "--device=cpu"
    assert run("generate", "chat", PROMPT, *chosen) == f"{expected}\n"


def test_text_stays_text_under_an_ascii_locale(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path), word_tokenizer().save_pretrained(tmp_path)
    saved = tmp_path / "tokenizer.json"
    saved.write_text(re.sub(r'"w(\d+)"', r'"é\1語"', saved.read_text(encoding="utf-8")), encoding="utf-8")
    tokens = tiny("llama").generate(torch.tensor([[10, 20]]), max_new_tokens=6)[0, 2:].tolist()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    prompt = "é10語 é20語".encode().decode("ascii", "surrogateescape")  # as Python then decodes its arguments
    assert main.main(["generate", str(tmp_path), prompt, "--max-new-tokens=6", "--device=cpu"]) == 0
    assert written.getvalue().decode().split() == [f"é{token}語" for token in tokens]


def test_the_prompt_from_a_file_or_a_pipe(run, tmp_path):
    saved = b"\xef\xbb\xbfw10 w20\r\nw30 w40\r\n"
    (tmp_path / "prompt.txt").write_bytes(saved)
    arguments = "generate", "llama", "--max-new-tokens=4"
    expected = run(*arguments, PROMPT)
    assert run(*arguments, "--file", tmp_path / "prompt.txt") == expected
    assert run(*arguments, stdin=saved) == run(*arguments, "-", stdin=saved) == expected
    assert run(*arguments, "--sparse", PROMPT) == expected  # too short to be sparse


def test_generation_stops_at_the_last_position(run):
    assert run("generate", "llama", "w10 " * 509, "--json")["new_tokens"] == 3


def test_inspect_needs_only_the_config(run):
    report = fastpatch.patch_report(fastpatch.patch_model(tiny("llama")))
    assert run("inspect", "config only", "--json")["patched"] == [vars(entry) for entry in report.patched]
    default, asked = (run("inspect", "t5", *x, "--json")["replays"] for x in ([], ["--cuda-graphs=generate"]))
    assert default["generate"] == asked["generate"] and default["forward"] != asked["forward"]
    assert run("inspect", "t5").startswith("T5ForConditionalGeneration\n")
    assert any(entry["kind"] == "attention" for entry in run("inspect", "t5", "--json")["patched"])


def test_inspect_prints_one_program_for_equal_layers_and_says_why_others_have_none(run):
    (listing,) = run("inspect", "config only", "--program", "--json")["programs"]
    assert listing["layers"] == ["model.layers.0", "model.layers.1"] and listing["program"].count("fused_linear") == 4
    assert f"model.layers.0 and 1 more:\n{listing['program']}" in run("inspect", "config only", "--program")
    assert "no program, as the layer takes a" in run("inspect", "t5", "--program")


@pytest.mark.parametrize("name", ["config only", "t5"])
def test_inspect_prints_the_launches_of_a_decode_step(run, name):
    listing = run("inspect", name, "--program", "--json")["step_program"]
    assert (
        "norm+matvec" in listing
        and "cache_write+decode_attention(" in listing
        and listing in run("inspect", name, "--program")
    )


@pytest.mark.parametrize("name", ["llama", "t5", "classifier"])
def test_verify_passes(run, device, name):
    result = run("verify", name, "--text", TEXT, "--device", device, "--reference-on-cpu", "--json")
    assert result["passed"] and 0 < result["patched_error"] <= result["allowed_error"] < 1e-5
    assert result["generated_alike"] == result["generated_tokens"] == (None if name == "classifier" else 32)


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_wrong_kernel_fails_verify_and_doctor(run, monkeypatch, factor):
    def wrong(x, *rest):
        return normalize(x, *rest) * (factor if x.shape[1] in (50, 96) else 1)  # lengths that no probe uses

    monkeypatch.setattr("fastpatch.patching.rules.norm.normalize", wrong)
    assert "FAILED, first at model.layers.0.input_layernorm" in run("verify", "llama", "--text", TEXT, status=1)
    assert not run("verify", "llama", "--text", TEXT, "--json", status=1)["passed"]
    assert re.search(r"PROBLEM +the self-test .* is not accurate, first at", run("doctor", status=1))


@pytest.mark.parametrize("arguments", [("t5",), ("config only", "--random-weights", "--dtype=BF16")])
def test_bench(run, device, arguments):
    result = run("bench", *arguments, "--batch=2", "--prompt-tokens=9", "--new-tokens=8", "--device", device, "--json")
    assert result["dtype"] == ("float32" if len(arguments) == 1 else "bfloat16")
    assert result["replayed"] == (device == "cuda")
    for figures in (result["stock"], result["patched"]):
        assert min(figures["prefill_ms"], figures["first_call_s"], figures["later_call_s"]) > 0
        assert (figures["peak_memory_gb"] is None) == (device == "cpu")


def test_benchs_figures_follow_from_its_times(run, monkeypatch):
    """A prompt takes 10 ms, a step 2 ms and a forward 10 ms."""
    monkeypatch.setattr(timing, "seconds", lambda call, device: 0.008 + 0.002 * getattr(call, "args", [1])[-1])
    monkeypatch.setattr(timing, "copy_speed", lambda device: 1e10)
    monkeypatch.setattr(timing, "matmul_speed", lambda device, dtype: 1e11)
    result = run("bench", "llama", "--batch=3", "--new-tokens=8", "--device=cpu", "--json")
    assert (result["call"], result["prompt_tokens"], result["limit"]["bound"]) == ("generate", 128, "memory")
    assert result["new_lengths"] == 4 and result["patched"]["new_lengths_s"] == pytest.approx(4 * 0.024)
    assert [result[side]["cold_start_s"] for side in ("stock", "patched")] == pytest.approx([0.12, 0.13])
    assert result["patched"]["decode_tokens_per_s"] == pytest.approx(3 / 0.002)
    assert result["patched"]["share_of_limit"] == pytest.approx(result["limit"]["weight_bytes"] / 1e10 / 0.002)
    for tokens, bound, amount, speed in ((1, "memory", "weight_bytes", 1e10), (128, "compute", "flops", 1e11)):
        result = run("bench", "classifier", "--prompt-tokens", tokens, "--device=cpu", "--json")
        assert (result["call"], result["new_tokens"], result["limit"]["bound"]) == ("forward", None, bound)
        assert result["stock"]["share_of_limit"] == pytest.approx(result["limit"][amount] / speed / 0.01)
    assert re.search(r"forward, ms +10.00 +10.00\nshare of the limit +[\d.]+%", run("bench", "classifier"))


@pytest.mark.parametrize("longest", [1, 2, 3, 9, 128, 500])
def test_no_length_of_benchs_varied_calls_has_been_seen_by_either_side(longest):
    work = bench.Workload("forward", None, None, inputs.of_tokens(torch.ones(2, longest)).inputs, None)
    stock, patched = (
        [x["input_ids"].shape[1] for x in work.shorter_batches(is_patched=side)] for side in (False, True)
    )
    assert patched == [length + 1 for length in stock] and len({*stock, *patched, longest}) == 2 * len(stock) + 1
    assert len(stock) == {1: 0, 2: 0, 3: 1, 9: 2}.get(longest, 16)


@pytest.mark.parametrize("arguments", [("generate", "llama", PROMPT), ("verify", "llama"), ("bench", "llama")])
def test_an_error_that_stock_raises_too_gets_one_line(run, monkeypatch, arguments):
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, input: {}["key"])
    last = run(*arguments, status=main.MISTAKE).splitlines()[-1]
    assert last.endswith("error: the model fails without fastpatch too: KeyError: 'key'")


@pytest.mark.parametrize("arguments", [("generate", "llama", TEXT), ("verify", "llama", "--text", TEXT)])
def test_a_fault_of_ours_keeps_its_traceback(run, monkeypatch, arguments):
    def broken(x, *rest):
        return {}["key"] if x.shape[1] == 50 else normalize(x, *rest)

    monkeypatch.setattr("fastpatch.patching.rules.norm.normalize", broken)
    with pytest.raises(KeyError):
        run(*arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not overcommit")
def test_the_host_refuses_memory_that_it_lacks(monkeypatch):
    monkeypatch.delattr(psutil.Process, "rlimit", raising=False)  # as under conda's Python
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**28))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(ValueError, match="out of memory on cpu: cure"), within_memory(torch.device("cpu"), "cure"):
        torch.empty(2**31, dtype=torch.uint8)
    assert torch.empty(2**31, dtype=torch.uint8).numel() == 2**31


def test_doctor(run, monkeypatch):
    monkeypatch.setattr(doctor, "_driver", lambda: "580.1" if torch.cuda.is_available() else None)
    result = run("doctor", "--json")
    assert result["versions"]["transformers"] == transformers.__version__
    assert list(result["self_test"].values()) == [True] * max(torch.cuda.device_count(), 1)

    monkeypatch.setattr(doctor, "_driver", lambda: "580.1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "there is an NVIDIA GPU, but torch does not see it" in run("doctor", status=1)


@pytest.mark.parametrize(
    ("capability", "error", "status", "advice"),
    [
        ((8, 9), "", 0, None),
        ((12, 0), "", 0, r"note +GPU 0 runs on PTX.*TORCH_CUDA_ARCH_LIST=12.0 .*--no-cache-dir"),
        ((8, 0), "cudaErrorNoKernelImageForDevice", 1, r"PROBLEM .*built for sm_86.*_LIST=8.0 .*--no-cache-dir"),
    ],
)
def test_doctor_on_another_gpu_than_the_builds(run, monkeypatch, capability, error, status, advice):
    gpu = SimpleNamespace(name="Other", major=capability[0], minor=capability[1])
    kernels = SimpleNamespace(architectures=lambda: "sm_86 compute_86", device_error=lambda index: error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(library, "kernels", kernels)
    monkeypatch.setattr(library, "load_problem", lambda: None)
    monkeypatch.setattr(library, "device_problem", library.device_problem.__wrapped__)
    monkeypatch.setattr(doctor, "_self_test", lambda device: None)
    output = run("doctor", status=status)
    assert re.search(advice, output) if advice else "pip install" not in output


def test_loading_asks_for_no_hub_kernels(run, monkeypatch):
    """Even on the CPU: a model that has them on fetches them at its first train() or eval() on a GPU."""
    loaded = []
    monkeypatch.setattr(generate, "patch_model", lambda model, **_: loaded.append(model.use_kernels) or model)
    run("generate", "llama", PROMPT, "--max-new-tokens=1")
    assert loaded == [False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["train"], "invalid choice: 'train'"),
        (["inspect", "./missing"], "cannot load the config of './missing': there is no such folder"),
        (["inspect", "llama", "--cuda-graphs=forward,all"], "expected none, or any of generate,forward,training"),
        (["inspect", "."], "the folder has no config.json"),
        (["inspect", "trained"], "name one of its checkpoints, such as the latest, 'trained/checkpoint-1000'"),
        (["inspect", "exports"], "name a model in it, such as 'exports/final'"),
        (["inspect", "llama", "--revision=v2"], "--revision is for a model on the hub, and this is a folder"),
        (["verify", "llama", "--dtype=int8"], "expected auto, fp32, fp16 or bf16, got 'int8'"),
        (["generate", "llama", "w1", "--temperature=-1"], "expected a number of 0 or more, got '-1'"),
        (["generate", "llama", "w1", "--temperature=nan"], "expected a number of 0 or more, got 'nan'"),
        (["generate", "llama", "w1", "--language=fr"], "--language: expected a speech model that takes one"),
        (["generate", "llama", "w1", "--system=w2"], "--system: expected a model with a chat template"),
        (["generate", "deaf chat", "w1", "--system=w2"], "it has no place for a system message"),
        (["generate", "strict chat", "w1", "--system=w2"], "chat template refuses it: TemplateError: System role"),
        (["inspect", "diffusion"], "it is a diffusers pipeline"),
        (["generate", "llama", "caf\udce9"], "PROMPT: expected UTF-8 text, got another byte at position 3"),
        (["verify", "llama", "--text=\udcff"], "--text: expected UTF-8 text"),
        (["generate", "small vocabulary", "w250"], "larger than the model's vocabulary of 220: it gave token 250"),
        (["verify", "small vocabulary", "--text=w220"], "larger than the model's vocabulary of 220"),
        (["bench", "llama", f"--batch={10**13}"], "out of memory on cpu: try a smaller --batch"),
        (["bench", "classifier", "--prompt-tokens=513"], "fits the model's 512 positions, got 513 tokens"),
        (["bench", "llama", "--image=x.png"], "--image: expected a model that takes image input"),
        (["inspect", "own code"], "pass --trust-remote-code"),
        (["generate", "llama"], "expected a prompt, got an empty one"),
        (["generate", "llama", "w1", "--file", "x"], "either PROMPT or --file"),
        (["generate", "llama", "--file", "missing.txt"], "No such file or directory: 'missing.txt'"),
        (["generate", "llama", "--file", "latin-1.txt"], "latin-1.txt: expected UTF-8 text"),
        (["generate", "llama", "w10 " * 512], "leaves room in the model's 512 positions, got 512"),
        (["generate", "llama", "w1", "--max-new-tokens=0"], "expected at least 1, got 0"),
        (["generate", "llama", "w1", "--device=cuda:99"], "got 'cuda:99'"),
        (["generate", "t5", "w1", "--sparse"], "a layer that can use it"),
        (["generate", "classifier", "w1"], "causal or seq2seq language model, got a BertForSequenceClassification"),
        (["generate", "config only", "w1"], "cannot load the tokenizer of 'config only'"),
        (["verify", "llama", "--text="], "the tokenizer finds a token, got none"),
        (["verify", "cut short"], "cannot load the weights of 'cut short'"),
        (["bench", "llama", "--train", "--load-in-4bit"], "--train: expected plain weights or an adapter"),
        (["bench", "config only"], "cannot load the weights of 'config only'"),
        (["bench", "llama", "--new-tokens=400"], "at most the 384 positions that are left, got 400"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line(run, arguments, message):
    last = run(*arguments, status=main.MISTAKE).splitlines()[-1]
    assert last.startswith("fastpatch") and message in last


def test_python_dash_m_into_a_closed_pipe(folders):
    command = [sys.executable, "-m", "fastpatch", "generate", folders / "llama", PROMPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Traceback" not in (errors := process.stderr.read()) and "loading" in errors
    assert process.returncode == main.FAILED


def test_the_readmes_code(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(code.replace("generate(...)", "generate(max_new_tokens=2)"), {"model": tiny("llama")})
    assert "runs as FastRMSNorm" in capsys.readouterr().out

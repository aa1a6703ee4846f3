"""`fastpatch run` on programs that load models: a script with workers, `transformers serve` and lm-eval."""

import atexit
import gc
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import fastpatch
from fastpatch.cli import job_report, patch_on_load
from fastpatch.graphs.outcome import History
from fastpatch_launcher import flags
from fastpatch_launcher.job import Job
from support import tiny, word_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="run needs Linux")

RUN = sys.executable, "-m", "fastpatch_launcher", "run"
TESTS = Path(__file__).parents[1]
TOKENS = torch.tensor([[10, 20, 30, 40]])
# As the user's own sitecustomize, this gives each process that loads a model the CPU's stand-in for CUDA graphs.
REPLAY_ON_CPU = """
import os
if "FASTPATCH_RUN" in os.environ:
    import tape
    from fastpatch.cli import job_report
    job_report._FREE_SECONDS = 1e9  # or a busy machine would decide which calls a killed process has counted
    (replaying := tape.installed()).__enter__()
"""
SCRIPT = """
import multiprocessing, sys, torch, transformers

def load():
    global model
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", use_kernels=False)

def answer(count):
    return model.generate(torch.tensor([[10, 20, 30, 40]]), max_new_tokens=count)[0].tolist()

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1, load) as pool:  # Its end kills the worker with SIGTERM.
        print(pool.map(answer, [6, 7, 8]))
    load()
    print(answer(9))
    del model
    sys.exit(3)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tokenizer = word_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "w5 {{ messages[0].content }} w6", "<pad>"
    tiny("llama").save_pretrained(root / "llama"), tokenizer.save_pretrained(root / "llama")
    transformers.BertModel(tiny("bert", is_decoder=False).config).save_pretrained(root / "bert")
    (root / "site").mkdir(), (root / "site/sitecustomize.py").write_text(REPLAY_ON_CPU)
    return root


@pytest.fixture(autouse=True)
def beside_the_models(folders, monkeypatch):
    monkeypatch.chdir(folders)
    path = [folders / "site", TESTS, Path(fastpatch.__file__).parents[1], os.environ.get("PYTHONPATH", TESTS)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, path)))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def join_a_job(tmp_path, monkeypatch):
    """Makes the test's own process one of a job with the given flags, which spares it the start of another."""

    def join(*words):
        flags.add_patch_options(parser := flags.Parser())
        job = Job(vars(parser.parse_args(words)), str(tmp_path))
        monkeypatch.setenv("FASTPATCH_RUN", job.environment()["FASTPATCH_RUN"])
        patch_on_load.install(transformers.PreTrainedModel)
        return job

    join.at_exit = []
    monkeypatch.setattr(job_report, "atexit", type(atexit)("atexit"))
    job_report.atexit.register = lambda function, **options: join.at_exit.append(lambda: function(**options))
    monkeypatch.setattr(History, "observer", None)
    stock = vars(transformers.PreTrainedModel)["from_pretrained"]
    yield join
    transformers.PreTrainedModel.from_pretrained = stock


def stock_tokens(tokens, count):
    return tiny("llama").generate(tokens, max_new_tokens=count)[0].tolist()


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.large)])
def test_a_script_and_its_worker_give_stocks_tokens_and_a_report_each(start):
    Path("script.py").write_text(SCRIPT)
    result = subprocess.run([*RUN, "--exclude=*.mlp", "script.py", start], capture_output=True, text=True, timeout=600)
    assert result.returncode == 3, result.stderr
    assert result.stdout == f"{[stock_tokens(TOKENS, count) for count in (6, 7, 8)]}\n{stock_tokens(TOKENS, 9)}\n"
    processes = re.findall(r"^llama \(LlamaForCausalLM\), in process (\d+)$", result.stderr, re.MULTILINE)
    assert len(set(processes)) == len(processes) == 2
    assert re.findall(r"generate +(\d of \d) calls replayed", result.stderr) == ["3 of 3", "1 of 1"]
    assert len(re.findall(r"skipped +2 +mlp .* left out by include or exclude", result.stderr)) == 2


@pytest.mark.usefixtures("replay_on_cpu")
def test_a_model_is_freed_at_once_and_its_calls_are_all_counted(join_a_job, monkeypatch):
    job = join_a_job()
    monkeypatch.setattr(job_report, "_FREE_SECONDS", -1e9)  # as when the calls are too short to save after each
    model = transformers.AutoModel.from_pretrained("bert", use_kernels=False)
    with torch.no_grad():
        for length in range(5, 12):
            model(torch.arange(length)[None])
    expected, weight = fastpatch.patch_report(model), weakref.ref(model.encoder.layer[0].output.dense.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    join_a_job.at_exit[0]()
    (report,) = job.reports()
    assert expected.programs.served and f"ran {expected.programs.served} of 14 calls" in report
    assert expected.replays["forward"].verdict in report and "training" not in report


@pytest.mark.usefixtures("replay_on_cpu")
def test_the_report_follows_a_script_that_patches_again(join_a_job):
    job = join_a_job()
    model = fastpatch.patch_model(transformers.pipeline("text-generation", "llama", device="cpu").model, kinds="mlp")
    model.generate(TOKENS, max_new_tokens=6)
    (report,) = job.reports()
    assert "1 of 1 calls replayed" in report and "modules: 2 patched" in report


def test_an_option_is_left_out_only_for_the_models_that_cannot_use_it(join_a_job, capsys):
    join_a_job("--fused-loss", "--sparse", "--exclude=*.mlp", "--exclude=encoder.layer.0", "--cuda-graphs=none")
    llama = transformers.LlamaForCausalLM.from_pretrained("llama", use_kernels=False)
    bert, _ = transformers.AutoModel.from_pretrained("bert", output_loading_info=True, use_kernels=False)
    assert llama.train()(TOKENS, labels=TOKENS).logits is None
    patched = [entry.name for entry in fastpatch.patch_report(bert).patched]
    assert any("layer.1" in name for name in patched) and not any("layer.0" in name for name in patched)
    notes = re.findall(r"fastpatch run: (\w+) .*?: (--[\w-]+)", capsys.readouterr().err)
    assert notes == [("llama", "--exclude"), ("bert", "--exclude"), ("bert", "--fused-loss")]


def test_skip_padding(join_a_job):
    join_a_job("--skip-padding")
    mask = torch.ones_like(TOKENS).index_fill(1, torch.tensor(1), 0)
    states = transformers.AutoModel.from_pretrained("bert", use_kernels=False)(TOKENS, mask).last_hidden_state
    assert torch.equal(states.any(-1), mask.bool())


def test_strict_fails_the_load_if_the_kernels_cannot_run(join_a_job, monkeypatch):
    join_a_job("--strict")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(RuntimeError, match="cannot run its kernels"):
        transformers.AutoModel.from_pretrained("bert", use_kernels=False)


def test_a_model_that_loads_its_own_part_is_patched_whole(join_a_job):
    class WithATower(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            with torch.device("cpu"):
                self.tower = transformers.AutoModel.from_pretrained("llama", use_kernels=False)

    job = join_a_job()
    model = WithATower.from_pretrained("bert", use_kernels=False)
    assert any(entry.name.startswith("tower.") for entry in fastpatch.patch_report(model).patched)
    assert [report.split(",")[0] for report in job.reports()] == ["bert (WithATower)"]


def test_the_job_goes_on_without_a_place_for_its_report(join_a_job, tmp_path):
    join_a_job()
    tmp_path.rmdir()
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", use_kernels=False)
    assert model.generate(TOKENS, max_new_tokens=3)[0].tolist() == stock_tokens(TOKENS, 3)
    assert fastpatch.patch_report(model).patched


def recipe(start, **values):
    """The words of the manual's command that starts so, with a value for each name in capitals."""
    page = (TESTS.parent / "docs/recipes.md").read_text(encoding="utf-8")
    (line,) = re.findall(rf"^fastpatch run ({start} .*)$", page, re.MULTILINE)
    return re.sub(r"\b[A-Z]{4,}\b", lambda name: str(values[name[0]]), line).split()


@pytest.mark.packaging
def test_transformers_serve_answers_concurrent_clients_as_stock(tmp_path):
    pytest.importorskip("uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    prompts = [" ".join(f"w{10 + index * length}" for index in range(length)) for length in range(3, 11)]

    def ask(prompt):
        body = {"model": "llama", "messages": [{"role": "user", "content": prompt}], "max_tokens": 8, "temperature": 0}
        address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"content-type": "application/json"}
        with opener.open(urllib.request.Request(address, json.dumps(body).encode(), headers), timeout=300) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def expected(prompt):
        tokens = stock_tokens(word_tokenizer()(f"w5 {prompt} w6", return_tensors="pt").input_ids, 8)
        return word_tokenizer().decode(tokens[-8:], skip_special_tokens=True)

    log = tmp_path / "log"
    command = [*RUN, *recipe("transformers serve", MODEL="llama", PORT=port), "--device=cpu"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 300
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            with ThreadPoolExecutor(4) as clients:
                answers = list(clients.map(ask, prompts))
        finally:
            server.terminate()
    assert answers == list(map(expected, prompts))
    assert "8 of 8 calls replayed" in log.read_text(), log.read_text()


@pytest.mark.large
def test_lm_eval_gives_stocks_scores_and_texts(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    rows = [
        {"text": " ".join(f"w{9 + index * size}" for index in range(size)), "label": size % 2} for size in range(3, 15)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": ["w7 w8", "w30"], "doc_to_target": "label"},
        "write": {"doc_to_target": "w7", "generation_kwargs": {"until": ["w3"], "max_gen_toks": 8}},
    }
    for name, task in tasks.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | common | task))  # JSON is YAML too.

    def evaluate(*launcher):
        results = tmp_path / f"results {len(launcher)}"
        words = recipe("lm_eval", MODEL="llama", TASKS="choose,write")
        words += ["--device=cpu", f"--include_path={tmp_path}", "--log_samples", f"--output_path={results}"]
        done = subprocess.run([*launcher, *words], capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        logs = (next(results.rglob(f"samples_{name}_*")).read_text().splitlines() for name in tasks)
        choices, texts = ([json.loads(line)["filtered_resps"] for line in log] for log in logs)
        return [float(score) for row in choices for score, _ in row], texts, done.stderr

    (scores, texts, errors), (stock_scores, stock_texts, _) = evaluate(*RUN), evaluate(sys.executable, "-m")
    assert scores == pytest.approx(stock_scores, abs=1e-4) and texts == stock_texts and len(texts) == len(rows)
    assert re.search(r"generate +[1-3] of 3 calls replayed", errors), errors

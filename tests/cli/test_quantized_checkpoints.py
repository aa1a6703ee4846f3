"""The commands on checkpoints that are quantised already. None may need a kernel from the hub."""

import shutil

import pytest
from checkpoints import checkpoint, keeping_fp8
from transformers.integrations import finegrained_fp8

from support import word_tokenizer

NAMES = {"int4": "int4", "fp8": "FP8Linear", "int3": "int3"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for folder, name in NAMES.items():
        word_tokenizer().save_pretrained(shutil.copytree(checkpoint(name, "llama"), root / folder))
    return root


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise ImportError("finegrained-fp8 kernel unavailable")

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", refuse)


@pytest.mark.parametrize("name", ["int4", pytest.param("fp8", marks=pytest.mark.gpu)])
def test_inspect_shows_the_packed_layers_and_their_programs(run, name):
    result = run("inspect", name, "--program", "--json")
    assert sum("FastQuantizedLinear" in entry["reason"] for entry in result["patched"]) == 14
    assert "packed_linear" in result["programs"][0]["program"] and "norm+matvec" in result["step_program"]


def test_inspect_says_why_a_layout_stays_stock(run):
    assert "our kernels do not read 3-bit int values" in run("inspect", "int3")


@pytest.mark.gpu
def test_verify_and_generate(run):
    assert run("verify", "fp8", "--json")["passed"]
    assert run("generate", "fp8", "w10 w20", "--max-new-tokens=4", "--json")["new_tokens"] == 4


@pytest.mark.parametrize(
    ("name", "bits"), [("int4", 4 + 16 / 64), pytest.param("fp8", 8 + 32 / (32 * 64), marks=pytest.mark.gpu)]
)
def test_bench_counts_the_packed_bytes(run, device, name, bits):
    with keeping_fp8():
        result = run("bench", name, "--prompt-tokens=4", "--new-tokens=8", "--device", device, "--json")
    values, head = 2 * 128 * (2 * 128 + 2 * 64 + 3 * 192), 2 * 128 * 256
    assert result["limit"]["weight_bytes"] == pytest.approx(values * bits / 8 + head, rel=0.02)
    assert (result["stock"] is None) == (name == "fp8") and result["replayed"] == (device == "cuda")

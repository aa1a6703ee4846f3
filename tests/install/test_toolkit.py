"""Which compiler the build takes, and that the sources suit the oldest."""

import platform
import re
import sys
from pathlib import Path

import pytest

from buildtools import toolkit

pytestmark = pytest.mark.packaging


@pytest.mark.parametrize(
    ("system", "machine", "opt_out", "reason"),
    [
        ("linux", "x86_64", "", None),
        ("linux", "aarch64", "0", None),
        ("linux", "x86_64", "1", "FASTPATCH_NO_CUDA is set"),
        ("darwin", "arm64", "", "there is no supported CUDA compiler for darwin on arm64"),
        ("linux", "riscv64", "", "there is no supported CUDA compiler for linux on riscv64"),
    ],
)
def test_when_cuda_is_skipped(monkeypatch, system, machine, opt_out, reason):
    with monkeypatch.context() as patch:
        patch.setenv("FASTPATCH_NO_CUDA", opt_out)
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        assert toolkit.reason_to_skip_cuda() == reason


def fake_nvcc(home, release):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
    nvcc.chmod(0o755)
    return nvcc


def test_cuda_home_comes_before_path_and_an_old_compiler_is_passed_over(monkeypatch, tmp_path):
    on_path, at_home, old = (fake_nvcc(tmp_path / release, release) for release in ["13.0", "12.4", "11.8"])
    monkeypatch.setenv("PATH", str(on_path.parent))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert toolkit.system_nvcc() == on_path
    monkeypatch.setenv("CUDA_HOME", str(at_home.parents[1]))
    assert toolkit.system_nvcc() == at_home
    monkeypatch.setenv("CUDA_HOME", str(old.parents[1]))
    assert toolkit.system_nvcc() is None


def test_no_compiler_at_all_is_explained(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"cuda-toolkit.*FASTPATCH_NO_CUDA=1"):
        patch.setattr(sys, "path", [])
        toolkit.pypi_nvcc()


def test_no_kernel_computes_in_a_half_type_below_sm_80():
    """CUDA 12.0 and 12.1 lack these bf16 intrinsics there. The build's flags take the operators away."""
    pattern = r"\b(__h\w+|h2?(?:exp|log|r?sqrt|rcp|sin|cos|tanh)\w*|\w*bfloat16\w*)\("
    conversions = {"__floats2bfloat162_rn", "__float2bfloat16_rn", "__bfloat162float", "__half2float"}
    sources = (Path(__file__).parents[2] / "csrc").rglob("*.cu*")
    guarded = re.compile(r"#if __CUDA_ARCH__ >= 800\n(?:[^#]|#pragma)*#endif")
    texts = {path.name: guarded.sub("", path.read_text()) for path in sources}
    uses = {(file, name) for file, text in texts.items() for name in set(re.findall(pattern, text)) - conversions}
    assert uses == {("dequantize.cuh", "__hfma2"), ("dequantize.cuh", "__high2half2")}  # on fp16, which sm_75 has

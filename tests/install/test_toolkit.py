"""Which compiler the build takes, and which GPUs it compiles for."""

import platform
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.packaging

# buildtools is not installed, and the checkout must stay off sys.path for an installed fastpatch to be tested.
toolkit = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "buildtools/toolkit.py")))

CUDA_12_0 = {50, 60, 70, 75, 80, 86, 89, 90}
CUDA_13_0 = {75, 80, 86, 89, 90, 100, 103, 110, 120, 121}


@pytest.mark.parametrize("unset", [None, "", " "])
def test_the_default_is_every_generation_that_the_compiler_knows(unset, capsys):
    assert toolkit.targets(unset, CUDA_13_0) == ["sm_75", "sm_80", "sm_90a", "compute_90", "sm_100", "sm_120"]
    assert toolkit.targets(unset, CUDA_12_0) == ["sm_75", "sm_80", "sm_90a", "compute_90"]
    assert "not compiling for 12.0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("8.6", "sm_86"),
        ("8.0;8.9+PTX", "sm_80 sm_89 compute_89"),
        (" 7.5, 12.0 10.0;", "sm_75 sm_120 sm_100"),
        ("9.0 9.0a+PTX", "sm_90a compute_90"),
        ("12.0f", "sm_120"),
        ("6.0 7.0 8.0", "sm_80"),
        ("Ampere;Hopper", "sm_80 sm_86 compute_86 sm_90a compute_90"),
        ("Volta;Turing", "sm_75 compute_75"),
    ],
)
def test_lists_written_for_torch(requested, expected):
    assert toolkit.targets(requested, CUDA_13_0) == expected.split()


@pytest.mark.parametrize(
    ("requested", "message"),
    [("sm_80", "such as 8.0.*got 'sm_80'"), ("7.0", "from 7.5 on, got '7.0'"), ("12.0", "cannot compile for 12.0")],
)
def test_a_bad_list_is_explained(requested, message):
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST: .*{message}"):
        toolkit.targets(requested, CUDA_12_0)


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

"""Which GPUs the build compiles for."""

import pytest

from buildtools.architectures import choose_targets

pytestmark = pytest.mark.packaging

CUDA_12_0 = {50, 60, 70, 75, 80, 86, 89, 90}
CUDA_12_8 = CUDA_12_0 | {100, 101, 120}
CUDA_13_0 = {75, 80, 86, 89, 90, 100, 103, 110, 120, 121}
PORTABLE = ["sm_75", "sm_80", "sm_90a", "compute_90", "sm_100", "sm_120"]


@pytest.mark.parametrize("unset", [None, "", " "])
def test_without_nvidia_smi_it_is_every_generation_that_the_compiler_knows(unset, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_targets(unset, CUDA_13_0) == PORTABLE
    assert choose_targets(unset, CUDA_12_0) == PORTABLE[:4]
    assert "not compiling for 12.0" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["echo 'No devices were found'; exit 6", "echo '[N/A]'", "echo 7.0"])
def test_without_a_gpu_that_we_can_serve_it_is_every_generation(fake_program, script):
    fake_program("nvidia-smi", script)
    assert choose_targets(None, CUDA_13_0) == PORTABLE


@pytest.mark.parametrize(
    ("gpus", "compiler", "expected"),
    [
        ("9.0 9.0", CUDA_13_0, "sm_90a compute_90"),
        ("12.0 8.6", CUDA_13_0, "sm_86 sm_120 compute_120"),
        ("6.1 8.9", CUDA_12_0, "sm_89 compute_89"),
        ("10.3", CUDA_12_8, "sm_100 compute_100"),
        ("12.1", CUDA_12_8, "sm_120 compute_120"),
        ("12.0", CUDA_12_0, "compute_90"),
        ("11.0 12.0", CUDA_12_8, "compute_100 sm_120 compute_120"),
    ],
)
def test_with_gpus_it_is_those_and_ptx(fake_program, gpus, compiler, expected):
    fake_program("nvidia-smi", f"printf '%s\\n' {gpus}")
    assert choose_targets(None, compiler) == expected.split()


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
        ("All", " ".join(PORTABLE)),
    ],
)
def test_a_list_written_for_torch_wins_over_the_gpus(fake_program, requested, expected):
    fake_program("nvidia-smi", "echo 12.1")
    assert choose_targets(requested, CUDA_13_0) == expected.split()


@pytest.mark.parametrize(
    ("requested", "message"),
    [("sm_80", "such as 8.0.*got 'sm_80'"), ("7.0", "from 7.5 on, got '7.0'"), ("12.0", "cannot compile for 12.0")],
)
def test_a_bad_list_is_explained(requested, message):
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST: .*{message}"):
        choose_targets(requested, CUDA_12_0)

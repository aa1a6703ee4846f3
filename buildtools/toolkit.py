"""Finds a CUDA compiler and decides which GPUs to compile for."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

# nvidia-cuda-nvcc alone would pull a mismatched nvvm.
PYPI_COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"
OLDEST_CUDA = 12
OLDEST_ARCHITECTURE = 75
# Machine code also runs on later minor versions (8.6, 8.9, 10.3, 12.1); the PTX serves every other GPU from 9.0 on.
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX 10.0 12.0"
NAMED_ARCHITECTURES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "All": DEFAULT_ARCHITECTURES,
    "Common": DEFAULT_ARCHITECTURES,
}


def reason_to_skip_cuda() -> str | None:
    if os.environ.get("FASTPATCH_NO_CUDA", "0") not in ("", "0"):
        return "FASTPATCH_NO_CUDA is set"
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return f"there is no supported CUDA compiler for {sys.platform} on {platform.machine()}"
    return None


def ask(program: Path | str, *arguments: str) -> str:
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout


def system_nvcc() -> Path | None:
    """The nvcc under CUDA_HOME if that is set, else on PATH or in /usr/local/cuda; None if it is too old."""
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    release = found and re.search(r"release (\d+)", ask(found, "--version"))
    return Path(found) if found and release and int(release[1]) >= OLDEST_CUDA else None


def pypi_nvcc() -> Path:
    for folder in sys.path:
        if (nvcc := Path(folder, "nvidia/cu13/bin/nvcc")).exists():
            return nvcc
    raise RuntimeError(
        f"no CUDA compiler found: install CUDA {OLDEST_CUDA} or later, or run pip install '{PYPI_COMPILER}', "
        "or set FASTPATCH_NO_CUDA=1 to install without kernels"
    )


def targets(requested: str | None, supported: set[int]) -> list[str]:
    """Turns a TORCH_CUDA_ARCH_LIST into nvcc's names: sm_NN for machine code, compute_NN for PTX."""
    requested = (requested or "").strip()
    entries = re.split(r"[;,\s]+", requested or DEFAULT_ARCHITECTURES)
    chosen = []
    for entry in " ".join(NAMED_ARCHITECTURES.get(entry, entry) for entry in entries).split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}")
        number = int(match[1] + match[2])
        # Lists written for torch often name GPUs older than ours, and the default names some that CUDA 12.0 lacks.
        if number < OLDEST_ARCHITECTURE or (number not in supported and not requested):
            print(f"fastpatch: not compiling for {entry}", file=sys.stderr)
            continue
        if number not in supported:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: this nvcc cannot compile for {entry}")
        chosen.append("sm_90a" if number == 90 else f"sm_{number}")  # wgmma needs the "a"
        if match[3]:
            chosen.append(f"compute_{number}")
    if not chosen:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected at least one GPU from 7.5 on, got {requested!r}")
    return list(dict.fromkeys(chosen))


def supported_architectures(nvcc: Path) -> set[int]:
    return {int(number) for number in re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))}

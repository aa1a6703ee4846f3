"""Finds a CUDA compiler and asks it about itself."""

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


def reason_to_skip_cuda() -> str | None:
    if os.environ.get("FASTPATCH_NO_CUDA", "0") not in ("", "0"):
        return "FASTPATCH_NO_CUDA is set"
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return f"there is no supported CUDA compiler for {sys.platform} on {platform.machine()}"
    return None


def ask(program: Path | str, *arguments: str) -> str:
    return subprocess.check_output([program, *arguments], text=True)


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


def identity(nvcc: Path) -> str:
    """What about the tools decides an object. The macros tell the host compiler in use, its target and its libc."""
    macros = ask(nvcc, "-E", "-x", "cu", "-Xcompiler=-dM", os.devnull).splitlines()
    flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return "\n".join([ask(nvcc, "--version"), *sorted(macros), *flags])


def supported_architectures(nvcc: Path) -> set[int]:
    return {int(number) for number in re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))}

"""Decides which GPUs to compile for. Targets have nvcc's names: sm_NN for machine code, compute_NN for PTX."""

import re
import subprocess
import sys
from collections.abc import Collection

OLDEST = 75
# Machine code also runs on later minor versions (8.6, 8.9, 10.3, 12.1); the PTX serves every other GPU from 9.0 on.
PORTABLE = "7.5 8.0 9.0+PTX 10.0 12.0"
EMBEDDED = (87, 88, 101, 110)  # code for these systems on a chip is not meant for other GPUs
PORTABLE_NAMES = ("All", "Common")
NAMES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
} | dict.fromkeys(PORTABLE_NAMES, PORTABLE)


def choose_targets(requested: str | None, supported: Collection[int]) -> list[str]:
    """The targets of a TORCH_CUDA_ARCH_LIST, or else of this machine's GPUs, or else of every GPU."""
    if requested and requested.strip():
        return listed_targets(requested.strip(), supported)
    return targets_for_gpus(local_gpus(), supported) or listed_targets("All", supported)


def local_gpus() -> set[int]:
    """The compute capabilities, times ten, of this machine's GPUs, whatever CUDA_VISIBLE_DEVICES hides."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return set()
    return {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", answer, re.MULTILINE)}


def targets_for_gpus(gpus: Collection[int], supported: Collection[int]) -> list[str]:
    """Machine code for each GPU that can have it, and PTX for the newest and for those that cannot."""
    chosen = []
    for gpu in sorted(gpus):
        if gpu < OLDEST:
            print(f"fastpatch: not compiling for this machine's GPU of compute capability {gpu / 10}", file=sys.stderr)
            continue
        nearest = max(number for number in supported if number == gpu or (number < gpu and number not in EMBEDDED))
        runs_machine_code = nearest // 10 == gpu // 10
        if runs_machine_code:
            chosen.append(_machine_code(nearest))
        if gpu == max(gpus) or not runs_machine_code:
            chosen.append(f"compute_{nearest}")
    return list(dict.fromkeys(chosen))


def listed_targets(requested: str, supported: Collection[int]) -> list[str]:
    """Reads a list in the form of TORCH_CUDA_ARCH_LIST."""
    chosen = []
    for name in re.split(r"[;,\s]+", requested):
        for entry in NAMES.get(name, name).split():
            match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
            if not match:
                raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}")
            number = int(match[1] + match[2])
            # Lists written for torch often name GPUs older than ours, and "All" names some that CUDA 12.0 lacks.
            if number < OLDEST or (number not in supported and name in PORTABLE_NAMES):
                print(f"fastpatch: not compiling for {entry}", file=sys.stderr)
                continue
            if number not in supported:
                raise ValueError(f"TORCH_CUDA_ARCH_LIST: this nvcc cannot compile for {entry}")
            chosen.append(_machine_code(number))
            if match[3]:
                chosen.append(f"compute_{number}")
    if not chosen:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected at least one GPU from 7.5 on, got {requested!r}")
    return list(dict.fromkeys(chosen))


def _machine_code(number: int) -> str:
    return "sm_90a" if number == 90 else f"sm_{number}"  # wgmma needs the "a"

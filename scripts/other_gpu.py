"""Runs the tests on this machine's GPU, with the code and the limits of another card. Other arguments go to pytest.

A copy of the checkout under build/ gets a library in which that card's source is compiled for this GPU too. The library
and the tests are told that card's compute capability, multiprocessors and shared memory, so a launch that asks for more
fails. torch's own kernels remain this GPU's.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CARD_VARIABLE = "FASTPATCH_TESTED_CARD"


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for


CARDS = {
    "7.5": Card(40, 64 * 1024),  # T4
    "8.0": Card(108, 163 * 1024),  # A100
    "8.6": Card(28, 99 * 1024),  # RTX 3060
    "8.9": Card(24, 99 * 1024),  # RTX 4060
    "12.0": Card(36, 99 * 1024),  # RTX 5060 Ti
}


def copy_checkout(target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name)


def build(copy: Path, capability: str, present: int) -> None:
    """Compiles the card's own machine code too, which shows that it builds. A newer card's source is this GPU's."""
    from buildtools.compile import build_library

    card, number = CARDS[capability], int(capability.replace(".", ""))
    flags = [
        f"-gencode=arch=compute_{min(number, present)},code=sm_{present}",
        "--pre-include=scripts/other_gpu.h",
        f"-DCARD_CAPABILITY={number}",
        f"-DCARD_MULTIPROCESSORS={card.multiprocessors}",
        f"-DCARD_SHARED_BYTES={card.shared_bytes}",
    ]
    os.environ.update(TORCH_CUDA_ARCH_LIST=capability, NVCC_APPEND_FLAGS=" ".join(flags))
    build_library(copy / "csrc", copy / "fastpatch/ops/libfastpatch.so")
    del os.environ["TORCH_CUDA_ARCH_LIST"], os.environ["NVCC_APPEND_FLAGS"]


def pytest_configure() -> None:
    """As a plugin, makes torch describe the card to this checkout's code. Other libraries must compile for the GPU."""
    import torch

    from fastpatch.patching.overlay import Overlay

    capability = os.environ[CARD_VARIABLE]
    major, minor = map(int, capability.split("."))
    properties = {"major": major, "minor": minor, "multi_processor_count": CARDS[capability].multiprocessors}

    def for_our_code(real: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
        def answer(*args: Any, **kwargs: Any) -> Any:
            is_ours = Path(sys._getframe(1).f_code.co_filename).is_relative_to(ROOT)
            return change(real(*args, **kwargs)) if is_ours else real(*args, **kwargs)

        return answer

    cuda: Any = torch.cuda
    cuda.get_device_capability = for_our_code(cuda.get_device_capability, lambda _: (major, minor))
    cuda.get_device_properties = for_our_code(cuda.get_device_properties, lambda real: Overlay(real, **properties))


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from buildtools.architectures import local_gpus

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("card", choices=CARDS, help="its compute capability")
    parser.add_argument("--build-for", type=float, metavar="CAPABILITY", help="only build, for a GPU that is elsewhere")
    args, for_pytest = parser.parse_known_args()
    present = {round(args.build_for * 10)} if args.build_for else local_gpus()
    if len(present) != 1:
        parser.error(f"expected a machine with one kind of GPU, or --build-for; got {len(present)} kinds")
    copy_checkout(copy := ROOT / "build" / f"gpu-{args.card}")
    os.chdir(copy)
    build(copy, args.card, present.pop())
    if not args.build_for:
        os.environ[CARD_VARIABLE] = args.card
        os.execv(sys.executable, [sys.executable, "-m", "pytest", "-p", "scripts.other_gpu", *for_pytest])


if __name__ == "__main__":
    main()

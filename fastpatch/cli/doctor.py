"""Check this machine and this install, and say how to cure what is wrong."""

import argparse
import importlib.metadata
import platform
import subprocess

import torch

from fastpatch.cli import inputs
from fastpatch.cli.output import Outcome, first_line, progress, table
from fastpatch.ops.core import library
from fastpatch.verification import verify
from fastpatch.version import __version__

PACKAGES = ("torch", "transformers", "accelerate", "apache-tvm-ffi")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This subcommand takes no arguments."""


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def _self_test(device: torch.device) -> str | None:
    """Verifies a small Qwen3 and a small T5, which cover the prefill kernels. Returns the failure, if any."""
    import transformers

    progress(f"testing on {device}")
    qwen = transformers.Qwen3Config(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    t5 = transformers.T5Config(vocab_size=256, d_model=128, d_ff=256, num_layers=1, feed_forward_proj="gated-gelu")
    torch.manual_seed(0)
    for model in (transformers.Qwen3ForCausalLM(qwen), transformers.T5ForConditionalGeneration(t5)):
        try:
            batch = inputs.for_forward(inputs.padded_batch(torch.randint(2, 256, (1, 96)), model), model)
            result = verify(model.to(device, torch.float16), inputs.placed(batch, model))
        except (RuntimeError, ValueError) as error:
            return first_line(error)
        if not result.passed:
            return f"{type(model).__name__} is not accurate, first at {result.first_difference}"
    return None


def run(args: argparse.Namespace) -> Outcome:
    versions = {"fastpatch": __version__, "python": platform.python_version()} | {x: _version(x) for x in PACKAGES}
    driver, unloaded, problems = _driver(), library.load_problem(), []
    built_for = None if unloaded else str(library.kernels.architectures())
    gpus: list[dict[str, str]] = []
    tested, notes = [], []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        gpus.append({"name": gpu.name, "compute_capability": f"{gpu.major}.{gpu.minor}"})
        if problem := library.device_problem(index):
            problems.append(f"fastpatch cannot use GPU {index}: {problem}")
        else:
            tested.append(torch.device("cuda", index))
            if notice := library.ptx_notice(index):
                notes.append(f"GPU {index} runs on PTX, which starts slowly and may lack the fastest kernels: {notice}")
    if driver and not gpus:
        cure = "install a CUDA build of torch"
        if torch.version.cuda:
            cure = f"check CUDA_VISIBLE_DEVICES, and that driver {driver} supports torch's CUDA {torch.version.cuda}"
        problems.append(f"there is an NVIDIA GPU, but torch does not see it: {cure}")

    failures = {str(device): _self_test(device) for device in tested or [torch.device("cpu")]}
    cure = "reinstall fastpatch, and if that does not help, report it with this output"
    problems += [f"the self-test on {device} failed ({cause}): {cure}" for device, cause in failures.items() if cause]
    self_test = {device: cause is None for device, cause in failures.items()}

    rows = [[name, version or "missing"] for name, version in versions.items()]
    rows.append(["driver", driver or "none"])
    rows += [["GPU", "{name}, compute capability {compute_capability}".format(**gpu)] for gpu in gpus]
    rows += [] if gpus else [["GPU", "none: patched models run in PyTorch, at about stock's speed"]]
    rows.append(["kernels", f"built for {built_for}" if built_for else f"none: {unloaded}"])
    for device, passed in self_test.items():
        rows.append(
            ["self-test", f"{'passed' if passed else 'FAILED'} on {device}{'' if tested else ', without kernels'}"]
        )
    rows += [["note", note] for note in notes]
    rows += [["PROBLEM", problem] for problem in problems]
    data = {"versions": versions, "driver": driver, "gpus": gpus, "built_for": built_for, "library_problem": unloaded}
    return Outcome(data | {"self_test": self_test, "notes": notes, "problems": problems}, table(rows), not problems)

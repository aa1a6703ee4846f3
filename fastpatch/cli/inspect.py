"""List what would be swapped and what not, from the config alone."""

import argparse
from dataclasses import asdict, replace

import torch

from fastpatch.cli import loading
from fastpatch.cli.output import Outcome
from fastpatch.inspection import gpu_problem, patch_report
from fastpatch.patcher import patch_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser, runs=False)


def run(args: argparse.Namespace) -> Outcome:
    model = loading.random_model(args, loading.config(args, generates=False), "meta")
    problem = gpu_problem(range(torch.cuda.device_count()))
    backend = ("torch", problem) if problem else ("cuda", "with the weights on a GPU")
    report = replace(patch_report(patch_model(model)), backend=backend[0], backend_reason=backend[1])
    data = {name: value for name, value in asdict(report).items() if name.startswith(("patched", "skipped", "backend"))}
    return Outcome({"architecture": type(model).__name__} | data, f"{type(model).__name__}\n{report}")

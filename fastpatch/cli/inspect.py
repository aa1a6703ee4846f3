"""Say what would replay, and what would be swapped, from the config alone."""

import argparse
from dataclasses import asdict, replace
from typing import Any

import torch

from fastpatch.cli import arguments, programs, step_program
from fastpatch.cli.loading import Checkpoint
from fastpatch.cli.output import Outcome, note, quietly
from fastpatch.compat import formats
from fastpatch.inspection import gpu_problem, patch_report
from fastpatch.patcher import patch_model
from fastpatch_launcher import flags

_FIELDS = "patched", "skipped", "left_stock", "replays", "backend", "backend_reason"  # the others are of past calls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_for_loading(parser)
    flags.add_cuda_graphs(parser)
    parser.add_argument("--program", action="store_true", help="also print the programs of its layers and decode step")
    parser.set_defaults(dtype="auto")


def _model_of(checkpoint: Checkpoint, *, is_run: bool) -> Any:
    """On the meta device, with the checkpoint's quantised layers if those can be made without their weights."""
    if method := checkpoint.quantization:
        try:
            with quietly():
                model = checkpoint.random_model("meta", is_quantized_as_saved=True)
            known = [known for _, known in formats.layers_of(model)]
            if not is_run or (known and not any(x.has_own_kernel for x in known)):
                return model
            cause = "--program cannot make up such weights"
        except ValueError as error:
            cause = str(error)
        note(f"the weights are quantised by {method}, but this report is of plain ones: {cause}")
    return checkpoint.random_model("meta")


def run(args: argparse.Namespace) -> Outcome:
    if args.program and args.load_in_4bit:
        raise ValueError("--program: expected plain weights, as it makes up no 4-bit ones, got --load-in-4bit")
    checkpoint = Checkpoint(args)
    model = _model_of(checkpoint, is_run=args.program)
    problem = gpu_problem(range(torch.cuda.device_count()))
    backend = ("torch", problem) if problem else ("cuda", "with the weights on a GPU")
    patch_model(model, cuda_graphs=args.cuda_graphs)
    report = replace(patch_report(model), backend=backend[0], backend_reason=backend[1])
    data = {name: value for name, value in asdict(report).items() if name in _FIELDS}
    text = f"{checkpoint.title}\n{report}"
    if args.program:
        found = programs.listings(model, torch.device("cpu") if problem else torch.device("cuda", 0))
        data["programs"], text = [x._asdict() for x in found], f"{text}\n\n{programs.as_text(found)}"
        if (step := step_program.listing(model)) is not None:
            data["step_program"], text = step, f"{text}\n\na decode step:\n{step}"
    return Outcome({"architecture": type(checkpoint.skeleton).__name__} | data, text)

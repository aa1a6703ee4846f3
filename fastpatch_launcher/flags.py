"""The parser that all subcommands use, and patch_model's options as flags."""

import argparse
from collections.abc import Callable
from typing import NoReturn

MISTAKE = 2  # the exit status
# These are patch_model's names, which cannot be imported without torch. A test keeps them equal.
KINDS = "rms_norm", "layer_norm", "activation", "mlp", "attention", "recurrent", "residual"
USES = "generate", "forward", "training"


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: error: {message}\n")


def _any_of(choices: tuple[str, ...]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = [] if text == "none" else [name.strip() for name in text.split(",")]
        if not set(chosen) <= set(choices):
            raise argparse.ArgumentTypeError(f"expected none, or any of {','.join(choices)}, got {text!r}")
        return chosen

    return names


def add_cuda_graphs(parser: argparse.ArgumentParser) -> None:
    description = f"what to replay: any of {','.join(USES)}, or none; default: all"
    parser.add_argument("--cuda-graphs", type=_any_of(USES), default=True, metavar="CALLS", help=description)


def add_patch_options(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each option of patch_model, which is parsed into that option's name."""
    parser.add_argument("--kinds", type=_any_of(KINDS), help=f"any of {', '.join(KINDS)}, or none; default: all")
    parser.add_argument("--include", action="append", metavar="GLOB", help="patch only these modules; may be repeated")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="leave these modules stock; may be repeated")
    add_cuda_graphs(parser)
    sparse = "approximate attention, for long texts"
    parser.add_argument("--sparse-attention", "--sparse", action="store_true", help=sparse)
    parser.add_argument("--fused-loss", action="store_true", help="train without holding, or returning, the logits")
    parser.add_argument("--skip-padding", action="store_true", help="give zeros for the hidden states of padding")
    parser.add_argument("--strict", action="store_true", help="fail to load a model if the kernels cannot run")

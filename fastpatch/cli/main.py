"""Parses the command line, prints a subcommand's outcome, and turns a mistake into one line."""

import argparse
import contextlib
import io
import json
import os
import sys
from collections.abc import Sequence

import torch

from fastpatch.cli import bench, doctor, generate, inspect, verify
from fastpatch.cli.output import first_line
from fastpatch.version import __version__
from fastpatch_launcher import run
from fastpatch_launcher.flags import MISTAKE, Parser

COMMANDS = {"generate": generate, "inspect": inspect, "verify": verify, "bench": bench, "doctor": doctor}
FAILED, INTERRUPTED = 1, 130


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="fastpatch", description="Try fastpatch on your own model and machine.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fastpatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=run.__doc__)  # for --help: the launcher runs it without coming here
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        if argv and argv[0] == name:  # parse_args refuses a flag before an optional PROMPT
            return command.parse_intermixed_args(argv[1:], argparse.Namespace(command=name))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # As prompts are read in UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):  # a model's own code may print
            outcome = COMMANDS[args.command].run(args)
        print(json.dumps(outcome.data, indent=2, allow_nan=False) if args.json else outcome.text, flush=True)
    except BrokenPipeError:  # as under `head`. Python flushes stdout once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (OSError, ValueError, ImportError, torch.OutOfMemoryError) as error:
        print(f"fastpatch {args.command}: error: {first_line(error)}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0 if outcome.passed else FAILED

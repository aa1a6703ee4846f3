"""Run a Python script, module or command with each model that it loads patched, and print the report at the end."""

import argparse
import contextlib
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence

from fastpatch_launcher import flags
from fastpatch_launcher.job import Job

_NO_MODEL = "fastpatch run: nothing was patched, as the command loaded no model with transformers' from_pretrained"


def _parser() -> flags.Parser:
    usage = "%(prog)s [options] (SCRIPT.py | -m MODULE | COMMAND) [its arguments]"
    parser = flags.Parser(prog="fastpatch run", usage=usage, description=__doc__, allow_abbrev=False)
    flags.add_patch_options(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _command(words: list[str], *, is_module: bool) -> list[str]:
    """The program to start, with its arguments."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ValueError("expected a script, -m and a module, or a command, got none")
    name, *arguments = words
    if is_module:
        return [sys.executable, "-m", *words]
    if name.endswith(".py") and os.path.isfile(name):
        return [sys.executable, *words]
    # The second folder has the commands of our own virtual environment, which need not be activated.
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return [program, *arguments]
    if os.path.exists(name):
        raise ValueError(f"expected a .py file or a program that may be executed, got {name!r}")
    raise ValueError(f"there is no script or command named {name!r}")


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    if sys.platform != "linux":
        parser.error("it needs Linux, as the kernels do")
    from fastpatch_launcher import process

    with tempfile.TemporaryDirectory(prefix="fastpatch-", ignore_cleanup_errors=True) as folder:
        try:
            command = _command(options.pop("words"), is_module=options.pop("is_module"))
            job = Job(options, folder)
            status = process.run_to_the_end(command, job.environment())
        except (OSError, ValueError) as error:
            parser.error(str(error))
        with contextlib.suppress(OSError):  # The terminal or the pipe may be gone, and the status still matters.
            print("\n".join(job.reports()) or _NO_MODEL, file=sys.stderr, flush=True)
    if status < 0:
        process.die_by(-status)
        return 128 - status  # as a shell reports it. A container's first process cannot die by its own signal.
    return status

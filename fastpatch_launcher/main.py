"""Chooses between `run` and the subcommands that need torch."""

import sys

from fastpatch_launcher import run


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        return run.main(sys.argv[2:])
    from fastpatch.cli import main as other_commands

    return other_commands.main()

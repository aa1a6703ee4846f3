"""What a subcommand hands back, and how it shows progress."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastpatch.patching.report import aligned


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    passed: bool = True


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(aligned(rows))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

"""What a subcommand hands back, and how it shows progress."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    passed: bool = True


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

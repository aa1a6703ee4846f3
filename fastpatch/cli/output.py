"""What a subcommand hands back, and how it shows progress."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastpatch.patching.report import aligned


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    passed: bool = True


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' warnings, for calls whose arguments the command chose and the user cannot change."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(aligned(rows))


def first_line(error: Exception) -> str:
    """With the second, if the first leads up to it."""
    first, second, *_ = *str(error).strip().splitlines(), "", ""
    return f"{first.strip()} {second.strip()}".strip() if first.rstrip().endswith(":") else first

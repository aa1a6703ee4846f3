"""A benchmark's results as Markdown, and as the data file from which the docs are drawn."""

import importlib.metadata
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("results.json")
DATA_VARIABLE = "FASTPATCH_BENCHMARK_DATA"  # names the file that tables are added to
Rows = Mapping[str, Mapping[str, float | str]]


def installed(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def as_text(cell: float | str) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:.{0 if cell >= 1000 else 1 if cell >= 20 else 2}f}".replace("-0.00", "0.00")


def as_markdown(title: str, rows: Rows) -> str:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    lines = [[label, *(as_text(row.get(name, "")) for name in columns)] for label, row in rows.items()]
    header, *body = (f"| {' | '.join(line)} |\n" for line in ([title, *columns], *lines))
    return "".join([header, "|", "---|" * (len(columns) + 1), "\n", *body])


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def report(title: str, rows: Rows, on_cpu: bool = False, extends: bool = False) -> None:
    """With `extends`, these are more columns for rows that have been recorded."""
    import torch  # not at the top: drawing the docs needs none

    device = "CPU" if on_cpu else torch.cuda.get_device_name()
    print(f"\n{device}\n{as_markdown(title, rows)}", end="", flush=True)
    if path := os.environ.get(DATA_VARIABLE):
        versions = {name: installed(name) for name in ("torch", "transformers", "liger-kernel")}
        data = load(Path(path))
        if extends:
            rows = {label: row | rows.get(label, {}) for label, row in data[title]["rows"].items()}
        data[title] = {"device": device, "versions": versions, "rows": rows}
        Path(path).write_text(json.dumps(data, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

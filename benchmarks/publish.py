"""Draws the docs' tables and charts from results.json. A table is found by its title, the first cell of its header."""

import re
from pathlib import Path
from typing import Any

from tables import DATA, as_markdown, as_text, load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs/benchmarks.md", ROOT / "docs/sparse.md"]
COLOURS = {
    "stock": "#9aa0a6",
    "Liger": "#e8a33d",
    "torch.compile": "#9b7fc7",
    "fastpatch": "#1a73e8",
    "fastpatch, fused loss": "#0b3d91",
}
Panels = dict[str, dict[str, float]]


def with_tables(text: str, data: dict[str, Any]) -> str:
    def redrawn(table: re.Match[str]) -> str:
        return as_markdown(table[1], data[table[1]]["rows"]) if table[1] in data else table[0]

    return re.sub(r"^\| ([^|\n]+) \|.*\n(?:\|.*\n)*", redrawn, text, flags=re.MULTILINE)


def draw(path: Path, title: str, panels: Panels) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = [name for name in COLOURS if any(name in values for values in panels.values())]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastpatch", "font.size": 9}):
        figure = Figure((9, 1.1 + 0.3 * len(names)), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        for axes, (label, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
            bars = axes.barh(names, [values.get(name, 0) for name in names], color=[COLOURS[name] for name in names])
            axes.bar_label(bars, [as_text(values.get(name, "not run")) for name in names], padding=3)
            axes.set(title=label.replace(", ", "\n", 1), xticks=[], ylim=(len(names) - 0.5, -0.5))
            axes.margins(x=0.2)
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    data = load(DATA)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), data), encoding="utf-8")

    def cells(title: str, label: str) -> dict[str, float]:
        return {name: cell for name, cell in data[title]["rows"][label].items() if name in COLOURS}

    by_model, forwards = "generate by model, tokens/s", "One forward, ms"
    card = data[by_model]["device"]
    labels = "llama-1b", "llama-8b", "qwen3-0.6b, sampling", "flan-t5-base"
    draw(ROOT / "docs/generate.svg", f"generate, tokens/s, on an {card}", {x: cells(by_model, x) for x in labels})

    panels = {label: cells(forwards, label) for label in ("minilm, fp32, 1 x 32", "bert-base, 256 x 256")}
    panels["bert-base training, 32 x 128"] = cells("One training step, ms", "bert-base, 32 x 128")
    title = "llama-1b training, 8 x 1024"
    panels[title] = {name: row["ms"] for name, row in data[title]["rows"].items()}
    draw(ROOT / "docs/passes.svg", f"One pass, ms (less is better), on an {card}", panels)


if __name__ == "__main__":
    main()

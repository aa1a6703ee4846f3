"""What each architecture is expected to get, on the oldest and the newest transformers.

Run with the JUnit file of a sweep, it rewrites this transformers' columns of expected.csv, and docs/architectures.md.
"""

import collections
import csv
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import transformers

TABLE, PAGE = Path(__file__).with_name("expected.csv"), Path(__file__).parents[2] / "docs" / "architectures.md"
VERSIONS, FACTS = ("oldest", "newest"), ("kinds", "replays", "passes")
COLUMNS = ["task", "model_type", *(f"{fact} ({version})" for version in VERSIONS for fact in FACTS)]
VERSION = VERSIONS[not transformers.__version__.startswith("5.17.")]


def load():
    with TABLE.open(encoding="utf-8", newline="") as file:
        return {(row["task"], row["model_type"]): row for row in csv.DictReader(file)}


def expected(task, model_type):
    """Each fact as a set of words. A type that the table lacks is expected to get nothing."""
    row = load().get((task, model_type), {})
    return {fact: set(row.get(f"{fact} ({VERSION})", "").split()) - {"none"} for fact in FACTS}


def updated(rows, junit_file):
    for case in ElementTree.parse(junit_file).iter("testcase"):
        facts = {item.get("name"): item.get("value") for item in case.iter("property")}
        if "kinds" in facts:
            task, model_type = re.search(r"\[\w+-(causal|seq2seq)-(.+)\]", case.get("name")).groups()
            row = rows.setdefault(
                (task, model_type), dict.fromkeys(COLUMNS, "") | {"task": task, "model_type": model_type}
            )
            row.update({f"{fact} ({VERSION})": facts.get(fact) or "none" for fact in FACTS})
    return dict(sorted(rows.items()))


def page_table(rows):
    groups = collections.defaultdict(list)
    for (task, model_type), row in sorted(rows.items(), key=lambda item: item[0][::-1]):
        if kinds := row["kinds (newest)"]:
            replays = {"bf16 fp32": "yes", "none": "no"}.get(row["replays (newest)"], f"in {row['replays (newest)']}")
            has_both = {("causal", model_type), ("seq2seq", model_type)} <= rows.keys()
            groups[replays, kinds.replace(" ", ", ")].append(f"{model_type} ({task})" if has_both else model_type)
    order = sorted(groups, key=lambda key: (key[0] != "yes", key[0], -key[1].count(","), key[1]))
    lines = [f"| {replays} | {kinds} | {', '.join(groups[replays, kinds])} |\n" for replays, kinds in order]
    count = sum(map(len, groups.values()))
    return "".join([f"| Replays | Kinds of patch | Model types, {count} in all |\n|---|---|---|\n", *lines])


if __name__ == "__main__":
    table = updated(load(), sys.argv[1])
    with TABLE.open("w", encoding="utf-8", newline="") as out:
        writer = csv.DictWriter(out, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(table.values())
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(text[: text.index("| Replay")] + page_table(table), encoding="utf-8")

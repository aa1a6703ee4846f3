"""Rewrites the table in docs/architectures.md from a sweep on a GPU. docs/development.md has the command."""

import collections
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"


def findings(junit_file):
    """What the passing tests recorded, by model type and task."""
    found = collections.defaultdict(dict)
    for case in ElementTree.parse(junit_file).iter("testcase"):
        name = re.search(r"\[(?:cuda-)?(causal|seq2seq)-(.+)\]", case.get("name"))
        if name and case.find("failure") is None:
            found[name[2], name[1]] |= {item.get("name"): item.get("value") for item in case.iter("property")}
    return {key: facts for key, facts in found.items() if "kinds" in facts}


def table(found):
    groups = collections.defaultdict(list)
    for (model_type, task), facts in sorted(found.items()):
        on_kernels, in_fp32 = (facts.get(f"replays {how}") == "True" for how in ("on the decode kernels", "in fp32"))
        replay = "decode kernels" if on_kernels else "fp32" if in_fp32 else "no"
        has_both = {(model_type, "causal"), (model_type, "seq2seq")} <= found.keys()
        groups[replay, facts["kinds"].replace(" ", ", ")].append(f"{model_type} ({task})" if has_both else model_type)
    order = sorted(groups, key=lambda key: (key[0], -key[1].count(","), key[1]))
    rows = [f"| {replay} | {kinds or 'none'} | {', '.join(groups[replay, kinds])} |\n" for replay, kinds in order]
    return "".join([f"| Replay | Kinds of patch | Model types, {len(found)} in all |\n|---|---|---|\n", *rows])


if __name__ == "__main__":
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(text[: text.index("| Replay | Kinds")] + table(findings(sys.argv[1])), encoding="utf-8")

"""The docs show the recorded figures, and their links lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_recorded_table_stands_once_as_it_was_measured(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import publish
    import tables

    text, data = "".join(page.read_text(encoding="utf-8") for page in publish.PAGES), tables.load(tables.DATA)
    assert data
    for title, table in data.items():
        assert text.count(tables.as_markdown(title, table["rows"])) == 1, title
    assert publish.with_tables(text.replace("| stock | ", "| stock | 9"), data) == text


def test_links():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)$", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, name, anchor)

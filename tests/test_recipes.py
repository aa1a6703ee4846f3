"""Each recipe of the manual, with and without fastpatch."""

import re
from pathlib import Path

import pytest
import torch

import fastpatch
from pass_cases import WARM_UP
from support import tiny, word_tokenizer

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
# The recipes that are commands are tested with `fastpatch run`.
RECIPES = {title: code for title, text in SECTIONS.items() for code in re.findall(r"(?s)```python\n(.*?)```", text)}
TEXTS = [" ".join(f"w{10 + index * length}" for index in range(length)) for length in (5, 9, 4, 12, 8, 7, 6, 11)]
REPLAYS = {"A threaded server": "generate", "sentence-transformers": "forward", "TRL's GRPO": "generate"}


@pytest.mark.usefixtures("replay_on_cpu")
@pytest.mark.parametrize("title", RECIPES)
def test_it_gives_stocks_result(title, tmp_path, monkeypatch):
    tokenizer = word_tokenizer()
    tokenizer.eos_token = "w2"
    tiny("llama").save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    texts = TEXTS * (WARM_UP + 2) if REPLAYS.get(title) == "forward" else TEXTS
    ours, stock = ({"MODEL": str(tmp_path), "TEXTS": texts} for _ in range(2))
    exec(RECIPES[title], ours)
    monkeypatch.setattr(fastpatch, "patch_model", lambda model, **_: model)
    exec(RECIPES[title], stock)
    report = fastpatch.patch_report(ours["model"])
    assert report.patched and (title not in REPLAYS or report.replays[REPLAYS[title]].replayed), report
    if "trainer" in stock:
        torch.testing.assert_close(measures(ours["trainer"]), measures(stock["trainer"]), atol=1e-4, rtol=1e-4)
    elif title == "A threaded server":
        assert ours["result"] == stock["result"] and all(stock["result"])
    else:
        torch.testing.assert_close(ours["result"], stock["result"], atol=1e-4, rtol=1e-4)


def test_the_report_says_that_trl_bypasses_the_fused_loss():
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model := fastpatch.patch_model(tiny("llama"), fused_loss=True))
    assert [entry.name for entry in fastpatch.patch_report(model).skipped] == ["lm_head"]


def measures(trainer):
    return [[line["loss"], line["grad_norm"], line.get("reward", 0.0)] for line in trainer.state.log_history[:2]]

"""MODEL as people type or paste it, and the revision that it is read at."""

import huggingface_hub
import peft
import pytest
import torch
import transformers

from fastpatch.cli.source import Source
from support import tiny, word_tokenizer


@pytest.mark.parametrize(
    ("text", "name", "revision"),
    [
        ("org/model", "org/model", None),
        ("https://huggingface.co/org/model", "org/model", None),
        ("https://huggingface.co/gpt2/", "gpt2", None),
        ("huggingface.co/org/model?library=transformers#usage", "org/model", None),
        ("https://hf.co/org/model/tree/main", "org/model", "main"),
        ("https://www.huggingface.co/gpt2/tree/v1.0", "gpt2", "v1.0"),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F7", "org/model", "refs/pr/7"),
        ("https://huggingface.co/org/model/tree/refs/pr/7", "org/model", "refs/pr/7"),
        ("https://huggingface.co/org/model/blob/0a1b2c/config.json", "org/model", "0a1b2c"),
        ("https://huggingface.co/org/model/discussions/3", "org/model", None),
        ("https://huggingface.co/org/tree", "org/tree", None),
    ],
)
def test_an_address_gives_its_name_and_revision(text, name, revision):
    assert Source.parse(text) == (name, revision)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://example.com/org/model", "expected the address of a model on huggingface.co"),
        ("https://huggingface.co/datasets/org/rows", "expected the address of a model"),
        ("https://huggingface.co/", "expected the address of a model"),
        ("https://huggingface.co/org/model/tree/v2/text_encoder", "its address is of a subfolder"),
        ("https://huggingface.co/org/model/tree/v1", "names the revision 'v1', but --revision 'v2'"),
    ],
)
def test_another_address_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Source.parse(text, "v2")


def test_a_tilde_that_the_shell_has_left(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my model").mkdir()
    assert Source.parse("~/my model") == (str(tmp_path / "my model"), None)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A hub cache, read offline, whose repositories have the revision v2 and no main."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name):
        (refs := tmp_path / f"models--org--{name}/refs").mkdir(parents=True)
        (refs / "v2").write_text("a" * 40)
        return refs.parent / "snapshots" / ("a" * 40)

    tiny("llama").save_pretrained(base := snapshot("base")), word_tokenizer().save_pretrained(base)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny("llama"), lora)
    lora.base_model_name_or_path, lora.revision = "org/base", "v2"
    adapted.save_pretrained(snapshot("lora"), save_embedding_layers=False)
    return tmp_path


@pytest.mark.parametrize("words", [("org/base", "--revision=v2"), ("https://huggingface.co/org/lora/tree/v2",)])
def test_every_file_is_read_at_the_revision(run, words):
    stock = transformers.AutoModelForCausalLM.from_pretrained("org/base", revision="v2", use_kernels=False)
    stock = (
        peft.PeftModel.from_pretrained(stock, "org/lora", revision="v2", torch_device="cpu")
        if len(words) == 1
        else stock
    )
    tokens = stock.generate(torch.tensor([[10, 20]]), max_new_tokens=6)[0, 2:]
    text = run("generate", *words, "w10 w20", "--max-new-tokens=6", "--device=cpu")
    assert text == word_tokenizer().decode(tokens, skip_special_tokens=True) + "\n"

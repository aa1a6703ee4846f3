"""Under the fused loss, a training call skips its padding unasked, if nobody could tell."""

import copy

import pytest
import torch
from transformers.models.llama import modeling_llama

from pass_cases import packed_calls, pair, ragged
from steps import assert_gradients_as_accurate
from tape import as_torchs


def step(model, inputs):
    model.train().zero_grad()
    with torch.autocast(
        model.device.type, torch.bfloat16, enabled=model.dtype is torch.float32 and model.device.type == "cuda"
    ):
        (loss := model(**inputs).loss).backward()
    return {name: x.grad for name, x in model.named_parameters()} | {"loss": loss.detach()[None]}


def assert_as_stock(device, inputs, prepare=lambda _: None):
    """Returns how many calls of layers were packed in the second step."""
    ours, stock = pair(device, "llama", "ForCausalLM", patch={"fused_loss": True})
    prepare(ours), prepare(stock)
    first, before = step(ours, inputs), packed_calls(ours)
    torch.testing.assert_close(step(ours, inputs), first, atol=0, rtol=0)
    expected = step(stock, inputs)
    assert_gradients_as_accurate(
        first,
        expected,
        step(copy.deepcopy(stock).double(), inputs),
        torch.bfloat16 if device == "cuda" else torch.float16,
    )
    return packed_calls(ours) - before


def labelled(device, side="right", **others):
    inputs = ragged(device, side=side)
    return (
        inputs
        | {"labels": inputs["input_ids"].where(inputs["attention_mask"].bool(), -100), "use_cache": False}
        | others
    )


@pytest.mark.parametrize("checkpoints", [False, True])
def test_unseen_padding_is_skipped(device, checkpoints):
    def prepare(model):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})

    assert assert_as_stock(device, labelled(device), prepare) >= 2


@pytest.mark.parametrize(
    "others", [{"use_cache": True}, {"output_hidden_states": True}, {"side": "left"}, {"labels": 1}]
)
def test_padding_that_could_be_seen_or_scored_is_kept(device, others):
    inputs = labelled(device, **others)
    assert not assert_as_stock(device, inputs | ({"labels": inputs["input_ids"]} if "labels" in others else {}))


def test_a_hook_keeps_the_padding(device):
    assert not assert_as_stock(
        device, labelled(device), lambda model: model.model.norm.register_forward_hook(lambda *_: None)
    )


def test_a_model_whose_own_code_reads_padding_keeps_it(device, monkeypatch):
    forward = modeling_llama.LlamaModel.forward

    def pooling(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state + output.last_hidden_state.mean(1, keepdim=True)
        return output

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", as_torchs(pooling))
    assert not assert_as_stock(device, labelled(device))

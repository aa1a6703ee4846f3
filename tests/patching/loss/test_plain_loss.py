"""The cross-entropy of a training call without fused_loss, which small logits get only in these tests."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastpatch import patch_model
from fastpatch.patching.loss import plain
from pass_cases import without_dropout
from steps import assert_as_accurate_a_step, assert_same_step, batch
from support import tiny, torch_operators


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(plain, "is_worth_it", lambda *_: True)


def pair(model_type, device, **options):
    stock = without_dropout(tiny(model_type, device)).train()
    return patch_model(copy.deepcopy(stock), **options), stock


def is_ours(model, **more):
    with torch_operators() as names:
        model(**batch(model), **more)
    return "aten::log_softmax" not in names


@pytest.mark.parametrize("model_type", ["bert", "t5", "llama"])
def test_the_loss_logits_and_gradients_are_stocks(device, model_type):
    ours, stock = pair(model_type, device)
    logits = assert_same_step(ours, stock).logits
    assert type(logits) is torch.Tensor and logits.is_contiguous()
    assert is_ours(ours) and not is_ours(stock)
    assert not torch._C._len_torch_function_stack()


def test_the_logits_have_their_gradient_and_may_be_changed(device):
    def gradient_of_logits(model):
        torch.manual_seed(0)
        output = model(**inputs)
        output.logits.detach().zero_()
        return torch.autograd.grad(output.loss, output.logits)

    ours, stock = pair("t5", device)
    inputs = batch(stock)
    torch.testing.assert_close(gradient_of_logits(ours), gradient_of_logits(stock))


def test_a_checkpoint_around_the_model_gets_stocks(device):
    ours, _ = pair("llama", device)
    inputs = batch(ours)
    with torch_operators() as names:
        checkpoint(lambda: ours(**inputs).loss, use_reentrant=False).backward()
    assert "aten::log_softmax" in names


def test_limited_kinds_and_evaluation_get_stocks(device):
    assert not is_ours(pair("llama", device, kinds=["rms_norm"])[0])
    assert not is_ours(pair("llama", device)[0].eval())


def test_an_exception_leaves_no_mode(device):
    ours, _ = pair("llama", device)
    with pytest.raises(ValueError, match="batch_size"):
        ours(**batch(ours) | {"labels": torch.zeros(1, 3, dtype=torch.long, device=device)})
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_vocabulary_that_is_no_multiple_of_eight(device, model_type):
    stock = tiny(model_type, device, vocab_size=261).train()
    stock.config.use_cache = False
    for module in stock.modules():
        vars(module).update({"p": 0.0} if isinstance(module, torch.nn.Dropout) else {})
    ours = patch_model(copy.deepcopy(stock))
    assert_as_accurate_a_step(ours, stock, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16), torch_operators() as names:
        logits = ours(**batch(ours)).logits
    assert "_RaggedLinear" in names
    assert (logits.shape[-1], logits.dtype, logits.is_contiguous()) == (261, torch.bfloat16, True)

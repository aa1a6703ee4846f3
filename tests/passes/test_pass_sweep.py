"""Every architecture that can be shrunk: whatever of its passes replays must give stock's answers."""

import copy

import pytest
import torch

import steps
import tiny_models
from fastpatch import patch_model
from pass_cases import TRAINING_WARM_UP, counts

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes")]


def inputs_of(model, length):
    inputs = {name: x[:, -length:].clone() for name, x in tiny_models.inputs(model, padded=True).items()}
    inputs["attention_mask"][1] = torch.arange(length) < length - 2
    inputs["input_ids"].random_(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN)
    return inputs


@pytest.mark.parametrize(("task", "model_type"), tiny_models.architectures())
def test_passes_give_stocks_answers(device, task, model_type, record_property):
    try:
        stock = tiny_models.build(task, model_type).to(device)
    except tiny_models.CannotShrink as reason:
        pytest.skip(str(reason))
    ours = patch_model(copy.deepcopy(stock))
    for length in (12, 16, 9, 7, *[14] * (TRAINING_WARM_UP + 1)):
        inputs = inputs_of(stock, length)
        with torch.no_grad():
            torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-3, rtol=1e-3)
    record_property("forward", str(counts(ours)))
    ours.train(), stock.train()
    try:
        torch.testing.assert_close(*(steps.step(stock, use_cache=False)[0].loss for _ in range(2)))
    except (ValueError, AssertionError, TypeError):
        return  # stock itself cannot train on this batch, or does not repeat under a seed
    steps.step(ours, use_cache=False)
    for _ in range(TRAINING_WARM_UP):
        tokens = steps.batch(stock)["input_ids"].random_(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN)
        found, expected = (steps.step(model, use_cache=False, input_ids=tokens) for model in (ours, stock))
        torch.testing.assert_close(*((x.loss, grads) for x, grads in (found, expected)), atol=1e-3, rtol=1e-2)
    record_property("training", str(counts(ours, "training")))

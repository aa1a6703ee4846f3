"""Runs any tiny architecture until its passes replay, and compares the replays with stock."""

import copy

import torch

import steps
import tiny_models
from fastpatch import patch_model
from pass_cases import TRAINING_WARM_UP, WARM_UP, counts, without_dropout


def inputs_of(model, length):
    inputs = {name: x[:, -length:].clone() for name, x in tiny_models.inputs(model, padded=True).items()}
    inputs["attention_mask"][1] = torch.arange(length) < length - 2
    inputs["input_ids"].random_(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN)
    return inputs


@torch.no_grad()
def replay_forwards(stock):
    """Gives the report's counts."""
    ours = patch_model(copy.deepcopy(stock))
    for _ in range(WARM_UP + 1):
        ours(**inputs_of(stock, 6))
    for _ in range(2):
        inputs = inputs_of(stock, 6)
        torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-3, rtol=1e-3)
    return counts(ours)


def replay_training_steps(stock):
    """Gives the report's counts, or None if stock itself cannot train on the batch, or does not repeat under a seed."""
    stock = without_dropout(copy.deepcopy(stock).train())
    ours = patch_model(copy.deepcopy(stock))
    try:
        torch.testing.assert_close(*(steps.step(stock, use_cache=False)[0].loss for _ in range(2)))
    except (ValueError, AssertionError, TypeError):
        return None
    inputs = steps.batch(stock)
    for _ in range(TRAINING_WARM_UP):
        ours(**inputs, use_cache=False)
    tokens = inputs["input_ids"].clone().random_(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN)
    found, expected = (steps.step(model, use_cache=False, input_ids=tokens) for model in (ours, stock))
    torch.testing.assert_close(*((x.loss, grads) for x, grads in (found, expected)), atol=1e-3, rtol=1e-2)
    return counts(ours, "training")

"""One training step, and its comparison with stock's."""

import copy

import torch

import half_products
import tiny_models
from support import assert_as_accurate


def batch(model, rows=2):
    inputs = tiny_models.inputs(model, padded=True, rows=rows)
    labels = inputs.get("decoder_input_ids", inputs["input_ids"]).flip(0)
    labels[1, :6] = -100  # also the last pad token's prediction, which is undefined
    return inputs | {"labels": labels}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def step(model, rows=2, autocast=None, scale=1, **options):
    """The output, and every gradient."""
    inputs = batch(getattr(model, "module", model), rows) | options
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(inputs["input_ids"].device.type, autocast, enabled=autocast is not None):
        output = model(**inputs)
    (output.loss * scale).backward()
    grads = {name: whole(parameter.grad) for name, parameter in model.named_parameters() if parameter.grad is not None}
    return output, {name.removeprefix("_orig_mod.").removeprefix("module."): grad for name, grad in grads.items()}


def assert_same_step(ours, stock, **options):
    (output, grads), (expected, expected_grads) = step(ours, **options), step(stock, **options)
    assert expected_grads
    torch.testing.assert_close(output.loss, expected.loss, atol=1e-5, rtol=1e-5, equal_nan=True)
    torch.testing.assert_close(grads, expected_grads, atol=2e-5, rtol=1e-3)
    if output.logits is not None:
        torch.testing.assert_close(output.logits[0], expected.logits[0], atol=1e-4, rtol=1e-4)
    return output


def assert_gradients_as_accurate(ours, stock, exact, precision):
    assert ours.keys() == stock.keys()
    for name in stock:
        if stock[name].numel() >= 4096:
            assert_as_accurate(ours[name], stock[name], exact[name], precision)
    # The rule is stated for 4096 values or more, so small tensors are judged together. Bias tables would drown there.
    small = {name for name in stock if stock[name].numel() < 4096}
    tables = {name for name in small if "relative_attention_bias" in name}
    for names in filter(None, (small - tables, tables)):
        assert_as_accurate(*(torch.cat([g[name].flatten() for name in names]) for g in (ours, stock, exact)), precision)


@half_products.through_fp32()
def assert_as_accurate_a_step(ours, stock, autocast=None, **options):
    exact = step(copy.deepcopy(stock).float(), **options)
    ours, stock = (step(model, autocast=autocast, **options) for model in (ours, stock))
    assert_as_accurate(ours[0].loss, stock[0].loss, exact[0].loss, autocast or torch.bfloat16)
    assert_gradients_as_accurate(ours[1], stock[1], exact[1], autocast or torch.bfloat16)

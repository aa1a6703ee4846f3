"""One training step, and its comparison with stock's."""

import torch

import tiny_models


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

"""Every causal-LM and seq2seq architecture that can be shrunk, patched against stock."""

import copy
import inspect

import pytest
import torch

import tiny_models
from fastpatch import patch_model, patch_report
from steps import assert_same_step, step
from support import assert_as_accurate

pytestmark = pytest.mark.sweep


def cast(model, mode):
    """Mixed is half-precision weights beside fp32 norms, as in quantised fine-tuning. It runs under autocast."""
    model = copy.deepcopy(model).to(torch.float32 if mode == "fp32" else torch.bfloat16)
    for module in model.modules():
        if mode == "mixed" and "norm" in type(module).__name__.lower():
            module.float()
    return model


def run(model, mode):
    # Any rounding sends the odd token to another expert. With few tokens, one such token would decide the error.
    routed = any(hasattr(module, "experts") for module in model.modules())
    inputs = tiny_models.inputs(model, padded=True, rows=64 if routed else 2)
    with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16, enabled=mode == "mixed"):
        out = model(**inputs).logits
    mask = inputs["attention_mask"].bool()
    return out[mask] if out.shape[:2] == mask.shape else out  # what a pad token predicts is undefined


def in_fp64(stock):
    """None for the few models that squeeze fp64's mask value into fp32."""
    precise = copy.deepcopy(stock).double()
    precise.set_experts_implementation("eager")  # the grouped product has no fp64
    try:
        exact = run(precise, "fp64")
    except RuntimeError:
        return None
    return exact if exact.isfinite().all() else None


@pytest.mark.parametrize(("task", "model_type"), tiny_models.architectures())
def test_logits_and_gradients_keep_their_accuracy(device, task, model_type, record_property):
    try:
        stock = tiny_models.build(task, model_type).to(device)
    except tiny_models.CannotShrink as reason:
        pytest.skip(str(reason))
    patched = patch_model(copy.deepcopy(stock), fused_loss=device == "cpu")
    assert all(entry.reason for entry in patch_report(patched).skipped)
    record_property("kinds", " ".join(sorted({entry.kind for entry in patch_report(patched).patched})))
    exact = in_fp64(stock)
    for mode in ("fp32", "bf16", "mixed"):
        try:
            expected = run(cast(stock, mode), mode)
        except RuntimeError:
            assert mode != "fp32"
            continue  # stock itself does not run in this mix of dtypes
        ours = run(cast(patched, mode), mode)
        if exact is None:
            torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
            exact = expected  # fp32 judges the half types
        else:
            assert_as_accurate(ours, expected, exact, torch.float32 if mode == "fp32" else torch.bfloat16)
    if device == "cpu":
        assert_same_loss(patched, stock)


def assert_same_loss(patched, stock):
    patched.training = stock.training = True  # the model alone, so that no dropout runs
    try:
        step(stock, use_cache=False)
    except (ValueError, AssertionError):
        return  # stock itself cannot train on this batch
    is_fused = assert_same_step(patched, stock, use_cache=False).logits is None
    assert is_fused != any(entry.kind == "loss" for entry in patch_report(patched).skipped)


def is_rms_like(module):
    name = type(module).__name__
    one_tensor = len(inspect.signature(type(module).forward).parameters) == 2
    return one_tensor and ("RMS" in name or (name.endswith("Norm") and hasattr(module, "variance_epsilon")))


def test_nine_in_ten_rms_classes_are_swapped_and_the_rest_have_a_reason():
    built, classes, unswapped = 0, set(), set()
    for architecture in tiny_models.architectures():
        try:
            model = tiny_models.skeleton(*architecture)
        except tiny_models.CannotShrink:
            continue
        built += 1
        candidates = {name: type(module) for name, module in model.named_modules() if is_rms_like(module)}
        report = patch_report(patch_model(model, kinds=["rms_norm", "layer_norm"]))
        missed = candidates.keys() - {entry.name for entry in report.patched}
        assert missed <= {entry.name for entry in report.skipped if entry.reason}, architecture
        classes.update(candidates.values())
        unswapped.update(map(candidates.get, missed))
    print(f"{built} architectures, {len(classes)} classes, unswapped: {sorted(cls.__name__ for cls in unswapped)}")
    assert built >= 200 and len(classes) >= 100 and len(unswapped) <= 0.1 * len(classes)

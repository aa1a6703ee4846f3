"""Every causal-LM and seq2seq architecture that can be shrunk, patched against stock."""

import copy

import pytest
import torch

import expectations
import half_products
import tiny_models
from calls import LOGITS, assert_same, forced, generate, prompts
from fastpatch import SparseAttentionConfig, patch_model, patch_report
from fastpatch.generation.state import cache as static_cache
from pass_sweep import replay_forwards, replay_training_steps
from steps import assert_same_step, step
from support import allowed_error, assert_as_accurate

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes"),
]


@pytest.fixture
def small_caches(device, monkeypatch):
    if device == "cpu":  # where spare slots take time
        monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 32)


def cast(model, mode):
    """Mixed is half-precision weights beside fp32 norms, as in quantised fine-tuning. It runs under autocast."""
    model = copy.deepcopy(model).to(torch.float32 if mode == "fp32" else torch.bfloat16)
    for module in model.modules():
        if mode == "mixed" and "norm" in type(module).__name__.lower():
            module.float()
    return model


def is_routed(model):
    """Any rounding sends the odd token to another expert. With few tokens, one such token would decide the error."""
    return any(hasattr(module, "experts") for module in model.modules())


def run(model, mode):
    inputs = tiny_models.inputs(model, padded=True, rows=64 if is_routed(model) else 2)
    autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=mode == "mixed")
    with torch.no_grad(), autocast, half_products.through_fp32():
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


@pytest.mark.usefixtures("small_caches", "replay_on_cpu")
@pytest.mark.parametrize(("task", "model_type"), tiny_models.architectures())
def test_it_gives_stocks_answers_and_gets_all_that_the_table_expects(device, task, model_type, record_property):
    expected = expectations.expected(task, model_type)
    try:
        stock = tiny_models.build(task, model_type).to(device)
    except tiny_models.CannotShrink as reason:
        assert not any(expected.values()), reason
        pytest.skip(str(reason))
    patched = patch_model(copy.deepcopy(stock), fused_loss=device == "cpu")
    kinds = {entry.kind for entry in patch_report(patched).patched} - {"loss"}
    assert_accurate_forwards(patched, stock)
    reasons = {"fp32": generate_in_fp32(patched, stock), "bf16": generate_in_bf16(patched, stock)}
    replays = {dtype for dtype, reason in reasons.items() if reason is None}
    passes = {"forward": replay_forwards(stock), "training": replay_training_steps(stock)}
    if task == "causal":
        assert_sparse_equals_dense_at_threshold_zero(stock)
    if device == "cpu":
        assert_same_loss(patched, stock)
    record_property("kinds", " ".join(sorted(kinds)))
    record_property("replays", " ".join(sorted(replays)))
    record_property("passes", " ".join(use for use, report in passes.items() if report and report.replayed))
    # In fp32, experts wait for the GPU. So does CPM-Ant, inside a masked_fill whose value is a tensor.
    if device == "cpu" or not (is_routed(stock) or model_type == "cpmant"):
        assert all(passes[use] and passes[use].replayed for use in expected["passes"]), passes
    assert kinds >= expected["kinds"], patch_report(patched)
    assert replays >= expected["replays"], reasons


def test_the_table_and_its_page_agree_and_most_architectures_replay():
    rows = expectations.load()
    assert expectations.PAGE.read_text(encoding="utf-8").endswith(expectations.page_table(rows))
    # The test above runs each of these, and fails if it does not replay.
    swept = [expectations.expected(*architecture) for architecture in tiny_models.architectures()]
    assert sum("bf16" in row["replays"] for row in swept) >= (180 if expectations.VERSION == "newest" else 160)
    assert sum("forward" in row["passes"] for row in swept) >= 160


def why_not_replayed(model):
    report = patch_report(model)
    return None if report.replayed and "not others" not in report.replay_reason else report.replay_reason


def generate_in_fp32(patched, stock):
    """Gives the reason if a step was not replayed."""
    try:
        expected = generate(stock, new=5, **LOGITS)
    except Exception as error:
        return f"stock does not generate: {error}"
    results = generate(patched, new=5, **LOGITS), expected
    torch.testing.assert_close(*((result.sequences, result.logits) for result in results), atol=1e-3, rtol=1e-3)
    if not why_not_replayed(patched):  # the same graph, on other lengths
        assert_same(patched, stock, new=3, cut=3)
    return why_not_replayed(patched)


def generate_in_bf16(patched, stock):
    inputs, length = prompts(stock, rows=8), 16 * (not stock.config.is_encoder_decoder) + 7
    tokens, rounded = torch.randint(10, 90, (8, length), device=stock.device), cast(stock, "bf16")
    try:
        expected, exact = (forced(model, tokens, **inputs) for model in (rounded, copy.deepcopy(rounded).float()))
    except Exception as error:
        return f"stock does not generate: {error}"
    result = forced(ours := cast(patched, "bf16"), tokens, **inputs)
    if is_routed(stock):
        errors = [(x - exact).norm(dim=-1).median() / exact.norm(dim=-1).median() for x in (result, expected)]
        assert errors[0] <= allowed_error(errors[1], torch.bfloat16)
    else:
        assert_as_accurate(result, expected, exact, torch.bfloat16)
    return why_not_replayed(ours)


def assert_sparse_equals_dense_at_threshold_zero(stock):
    config = SparseAttentionConfig(threshold=0, min_length=0)
    try:
        ours = patch_model(copy.deepcopy(stock), sparse_attention=config, cuda_graphs=False, kinds="attention")
    except ValueError as refusal:
        assert "a layer that can use it" in str(refusal)
        return
    try:
        expected = generate(stock, new=2, **LOGITS)
    except Exception:
        return  # stock does not generate
    torch.testing.assert_close(generate(ours, new=2, **LOGITS).logits, expected.logits, atol=1e-3, rtol=1e-3)
    report = patch_report(ours)
    if any("Sparse" in entry.reason for entry in report.patched):
        assert 1 in (report.prefill_density, report.decode_density)
    else:
        assert any("not sparse" in entry.reason for entry in report.skipped)


def assert_accurate_forwards(patched, stock):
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


def assert_same_loss(patched, stock):
    patched.training = stock.training = True  # the model alone, so that no dropout runs
    try:
        step(stock, use_cache=False)
    except (ValueError, AssertionError):
        return  # stock itself cannot train on this batch
    is_fused = assert_same_step(patched, stock, use_cache=False).logits is None
    assert is_fused != any(entry.kind == "loss" for entry in patch_report(patched).skipped)

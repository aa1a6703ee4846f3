"""Recurrent layers: which functions are replaced, and that a call gives what stock's does."""

import copy
import functools
import inspect
import io
import linecache

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2 as lfm2
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from calls import assert_same, assert_same_caches, forced, generate, pair, prompts
from fastpatch import patch_model, patch_report
from fastpatch.compat import kernels, recurrences
from fastpatch.patching.rules.recurrence import PatchedRecurrence
from steps import assert_as_accurate_a_step, assert_same_step
from support import assert_as_accurate, launched_kernels, logits, tiny
from tape import as_torchs

pytestmark = pytest.mark.usefixtures("replay_on_cpu")
CONVOLUTION, WHOLE_CONVOLUTION = "causal_conv1d_update", "causal_conv1d_fn"
DELTA_RULE = "torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"
STATE_SPACE = "mamba2_selective_state_update", "mamba2_chunk_scan"
BOTH = {CONVOLUTION, WHOLE_CONVOLUTION}
FUNCTIONS = {"lfm2": BOTH, "qwen3_5_text": {*BOTH, *DELTA_RULE}, "mamba2": {*BOTH, *STATE_SPACE}}
families = pytest.mark.parametrize("model_type", FUNCTIONS)


def layers(model):
    return [module for module in model.modules() if isinstance(module, PatchedRecurrence)]


def replaced(model):
    return {name for layer in layers(model) for names in layer._fastpatch_plan[:2] for name in names}


@families
def test_padded_rows_and_beams_get_stocks_tokens_and_cache(device, model_type):
    ours, stock = pair(device, model_type)
    assert replaced(ours) == FUNCTIONS[model_type]
    assert_same_caches(*assert_same(ours, stock, new=6))
    assert_same(ours, stock, new=6, num_beams=2)


@families
def test_half_precision_is_as_accurate(device, model_type):
    ours, stock = pair(device, model_type, torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    tokens, inputs = generate(exact), prompts(stock)
    assert_as_accurate(*(forced(model, tokens, **inputs) for model in (ours, stock, exact)), torch.bfloat16)
    assert patch_report(ours).replayed


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
def test_rejected_drafts_are_rolled_back(device, model_type):
    text, results = torch.tensor([[11, 12, 13, 14] * 4], device=device), []
    options = {"max_new_tokens": 8, "prompt_lookup_num_tokens": 3, "suppress_tokens": [*range(11), *range(15, 256)]}
    for model in pair(device, model_type):
        try:
            results.append(model.generate(text, eos_token_id=None, **options).tolist())
        except ValueError as refusal:  # older versions have no drafts for a stateful model
            results.append(str(refusal))
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "kernel"), [("qwen3_5_text", "delta_rule"), ("mamba2", "state_space")])
def test_a_prompt_runs_on_the_kernel_but_training_in_fp32_does_not(model_type, kernel):
    ours, stock = pair("cuda", model_type)
    with launched_kernels() as names:
        torch.testing.assert_close(logits(ours, padded=True)[0], logits(stock, padded=True)[0], atol=1e-3, rtol=1e-3)
    with launched_kernels() as in_training:
        assert_same_step(ours, stock)
    assert kernel in names and kernel not in in_training
    assert "convolution" in names and "convolution" in in_training


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_delta_rule_trains_in_bf16(dtype, autocast, checkpoints):
    models = [model.train() for model in pair("cuda", "qwen3_5_text", dtype)]
    for model in models if checkpoints else ():
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with launched_kernels() as names:
        assert_as_accurate_a_step(*models, autocast, use_cache=False)
    assert {"delta_gradients", "convolution"} <= set(names)


@pytest.mark.gpu
def test_a_prompt_does_not_wait_for_the_gpu_in_its_recurrent_layers(request):
    ours, stock = pair("cuda", "qwen3_5_text")
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    for layer in layers(ours):
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    torch.testing.assert_close(logits(ours, use_cache=True), logits(stock, use_cache=True), atol=1e-3, rtol=1e-3)


def edit(monkeypatch, module, name, old, new):
    """Gives the global a function whose source has been changed."""
    source = inspect.getsource(recurrences.in_pytorch(recurrences.without_module(getattr(module, name))))
    assert old in source
    source, path, made = source[source.index("def ") :].replace(old, new), f"<{name} with {new}>", {}
    monkeypatch.setitem(linecache.cache, path, (len(source), None, source.splitlines(True), path))
    exec(compile(source, path, "exec"), vars(module), made)
    monkeypatch.setattr(module, name, made[name])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (CONVOLUTION, "hidden_states_new[:, :, -state_len:]", "hidden_states_new[:, :, :state_len]"),
        (CONVOLUTION, "return out", "return out.clamp(-1e4, 1e4)"),
        (CONVOLUTION, "    return out", "    if len(out) > 8:\n        out = out * 2\n    return out"),
        (CONVOLUTION, "if activation is not None", "if activation is not None and len(out) < 8"),
        (CONVOLUTION, ".to(hidden_states.dtype)", ".float()"),
        (WHOLE_CONVOLUTION, "[:, :, :seq_len]", "[:, :, -seq_len:]"),
        (WHOLE_CONVOLUTION, "weight.unsqueeze(1)", "weight.detach().unsqueeze(1)"),
        (DELTA_RULE[0], "eps=1e-6", "eps=1e-5"),
        (DELTA_RULE[0], "(v_t - kv_mem)", "(v_t + kv_mem)"),
        (DELTA_RULE[1], "    decay = g", "    decay = g * 0\n    if sequence_length < 99:\n        decay = g"),
        (STATE_SPACE[0], "state.copy_(", "state.add_("),
        (STATE_SPACE[1], "max=dt_limit[1]", "max=None"),
        (STATE_SPACE[1], "dt = F.softplus(dt)", "dt = F.softplus(dt).clamp(max=50)"),
        (STATE_SPACE[0], "F.softplus(dt)", "F.softplus(dt, threshold=8)"),
    ],
)
def test_a_function_that_only_looks_alike_stays(monkeypatch, name, old, new):
    model_type, module = ("qwen3_5_text", qwen) if name in DELTA_RULE else ("mamba2", mamba2)
    model = tiny(model_type)
    edit(monkeypatch, module, name, old, new)
    assert replaced(patch_model(model)) == FUNCTIONS[model_type] - {name}


def test_an_edit_that_keeps_the_maths_is_replaced(monkeypatch):
    model = tiny("lfm2")
    edit(monkeypatch, lfm2, CONVOLUTION, "return out", "return 1 * out")
    assert replaced(patch_model(model)) == BOTH


def test_a_change_after_patching_is_followed(device, monkeypatch):
    ours, stock = pair(device, "lfm2")
    edit(monkeypatch, lfm2, CONVOLUTION, "return out", "return 2 * out")
    assert_same(ours, stock, new=5)
    assert any(CONVOLUTION in entry.reason for entry in patch_report(ours).skipped)


def test_a_package_keeps_the_prompt_and_hands_over_the_steps(device, monkeypatch):
    from transformers.integrations import hub_kernels

    model, called = tiny("qwen3_5_text", device), io.StringIO()
    for name in DELTA_RULE:
        plain = recurrences.in_pytorch(recurrences.without_module(getattr(qwen, name)))
        spy = functools.wraps(plain)(
            as_torchs(lambda *args, f=plain, **kwargs: print(f.__name__, file=called) or f(*args, **kwargs))
        )
        monkeypatch.setattr(hub_kernels, "resolve_internal_import", lambda *_, spy=spy: spy)
        monkeypatch.setattr(qwen, name, hub_kernels.use_kernel_func_from_hub_with_fallback(name, "math")(plain))
    ours = patch_model(copy.deepcopy(model))
    assert_same(ours, model, new=5)
    start = called.tell()
    generate(ours, new=5)
    assert set(called.getvalue()[start:].split()) == {DELTA_RULE[1]}


def test_a_hook_on_a_function_keeps_it(device):
    ours, seen = pair(device, "lfm2")[0], []
    if not (functions := kernels.functions_of(layers(ours)[0])):
        pytest.skip("without the kernels library, functions have no hooks")
    functions[CONVOLUTION].register_forward_hook(lambda *_: seen.append(1))
    generate(ours, new=2)
    assert seen

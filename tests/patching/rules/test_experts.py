"""Experts in prompts and in training. Only in these tests does the CPU run the ops' references, and not stock."""

import copy
import pickle

import peft
import pytest
import torch
from transformers.integrations import moe

import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.experts import block, products
from fastpatch.patching.padding import context
from fastpatch.patching.rules import experts
from steps import step
from support import assert_as_accurate, launched_kernels, logits, tiny
from tape import as_torchs


@pytest.fixture
def sorts(device, monkeypatch):
    """Gains an entry each time that a block of ours runs as Python."""
    if device == "cpu":
        monkeypatch.setattr(experts, "has_kernel_at", as_torchs(lambda _: True))
    elif not has_wgmma(0):
        pytest.skip("only Hopper has the kernel for training")
    calls, real = [], block.sort_slots
    monkeypatch.setattr(block, "sort_slots", as_torchs(lambda index, count: calls.append(count) or real(index, count)))
    return calls


def pair(model_type, device, sorts):
    stock = tiny(model_type, device, torch.bfloat16)
    ours = patch_model(copy.deepcopy(stock))
    sorts.clear()
    return ours, stock


def call_of(model, device):
    """The first experts, and a call for them."""
    module = model.model.layers[0].mlp.experts
    x, weights = (torch.randn(40, size, device=device).bfloat16() for size in (128, 2))
    return module, (x, torch.randint(4, (40, 2), device=device), weights)


def gradients(model):
    step(model.train())
    return torch.cat([x.grad.flatten() for name, x in model.named_parameters() if x.grad is not None and "mlp" in name])


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_logits_and_gradients(device, sorts, model_type):
    ours, stock = pair(model_type, device, sorts)
    exact = copy.deepcopy(stock).float()
    assert_as_accurate(logits(ours), logits(stock), logits(exact))
    assert sorts
    sorts.clear()
    assert_as_accurate(gradients(ours), gradients(stock), gradients(exact))
    assert sorts


@pytest.mark.usefixtures("replay_on_cpu")
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_programs_take_them_in(device, sorts, model_type):
    stock = tiny(model_type, device, torch.bfloat16, use_cache=False)
    ours = patch_model(copy.deepcopy(stock), cuda_graphs=False)
    sorts.clear()
    gradients(ours)
    assert sorts
    sorts.clear()
    assert_as_accurate(gradients(ours), gradients(stock), gradients(copy.deepcopy(stock).float()))
    assert not sorts


@pytest.mark.usefixtures("replay_on_cpu")
@pytest.mark.parametrize("is_training", [False, True])
def test_they_take_packed_tokens(device, sorts, monkeypatch, is_training):
    monkeypatch.setattr(context, "has_enough_padding", as_torchs(lambda *_: True))
    monkeypatch.setattr(context, "LEAST_WORK", 1)
    stock = tiny("qwen3_moe", device, torch.bfloat16, use_cache=False).train(is_training)
    ours = patch_model(copy.deepcopy(stock), cuda_graphs=False, skip_padding=True)
    real = tiny_models.inputs(stock, padded=True)["attention_mask"].bool()
    sorts.clear()
    assert_as_accurate(*(logits(model, True)[real] for model in (ours, stock, copy.deepcopy(stock).float())))
    assert sorts and patch_report(ours).programs.packed


def test_adapters_on_the_experts_train(device, sorts):
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    stock = peft.get_peft_model(tiny("qwen3_moe", device, torch.bfloat16), config, autocast_adapter_dtype=False)
    ours, exact = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    sorts.clear()
    for _ in range(2):
        assert_as_accurate(gradients(ours), gradients(stock), gradients(exact))
    assert len(sorts) >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_other_gpus_get_the_portable_kernel_but_not_in_training(device, sorts, monkeypatch):
    for owner in experts, products:
        monkeypatch.setattr(owner, "has_wgmma", as_torchs(lambda _: False))
    stock = tiny("qwen3_moe", device, torch.half)
    ours = patch_model(copy.deepcopy(stock))
    with launched_kernels() as names:
        assert_as_accurate(logits(ours), logits(stock), logits(copy.deepcopy(stock).float()))
    assert "tiled_products" in names and "grouped_products" not in names
    sorts.clear()
    gradients(ours)
    assert not sorts


def test_a_pickle_keeps_the_patch(device, sorts):
    module, call = call_of(pair("qwen3_moe", device, sorts)[0], device)
    assert torch.equal(pickle.loads(pickle.dumps(module))(*call), module(*call))
    assert len(sorts) == 2


def test_a_hook_on_the_activation_runs(device, sorts):
    module, call = call_of(pair("qwen3_moe", device, sorts)[0], device)
    module.act_fn.register_forward_hook(lambda module, args, out: 0 * out)
    assert not module(*call).any()
    assert sorts


@pytest.mark.parametrize("change", ["implementation", "activation", "helper", "gate", "parallel"])
def test_a_later_change_gets_stock(device, sorts, monkeypatch, change):
    ours, _ = pair("qwen3_moe", device, sorts)
    module, call = call_of(ours, device)
    if change == "implementation":
        ours.set_experts_implementation("eager")
    elif change == "activation":
        module.act_fn = torch.nn.Tanh()
    elif change == "helper":
        monkeypatch.setattr(moe, "_grouped_linear", lambda *args, real=moe._grouped_linear, **more: real(*args, **more))
    elif change == "gate":
        module._apply_gate = lambda product: product.chunk(2, -1)[0]
    else:
        module._is_expert_parallel = True
    module(*call)
    assert not sorts
    assert any(entry.name.endswith("0.mlp.experts") for entry in patch_report(ours).skipped)


def test_a_function_with_another_step_stays_stock(monkeypatch):
    """As a later release of transformers might have it."""
    real = moe.grouped_mm_experts_forward
    scope = {"__name__": moe.__name__, "real": real}
    doubled = eval("lambda *args: 2 * real(*args)", scope)
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", doubled)
    reasons = [entry.reason for entry in patch_report(patch_model(tiny("qwen3_moe"))).skipped]
    assert any("something else than two products" in reason for reason in reasons)

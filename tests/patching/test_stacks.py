"""Patched models inside autograd, accelerate, PEFT and DTensor."""

import copy

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor, init_device_mesh

import tiny_models
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.ops.norm.variants import normalize
from fastpatch.patching import swap
from fastpatch.patching.t5.attention import is_attention
from pass_cases import without_dropout
from steps import assert_gradients_as_accurate
from support import assert_as_accurate, logits, tiny

pytestmark = pytest.mark.usefixtures("replay_on_cpu")


def gradients(model, autocast=None):
    torch.manual_seed(1)
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        out = model(**tiny_models.inputs(model, padded=True), use_cache=False).logits[:, 5:]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    (out * weights).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize(
    "model_type", ["t5", "mt5", "llama", "qwen3", "gemma3_text", "phi3", "olmo2", "gpt2", "cohere"]
)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=["bf16", "autocast", "fp16 autocast"])
def test_every_gradient(device, model_type, autocast):
    dtype, precision = torch.float32 if autocast else torch.bfloat16, autocast or torch.bfloat16
    # In fp16, one ReLU that rounds to the other side of zero outweighs all else in so small a model.
    smooth = {"dense_act_fn": "gelu_new"} if (model_type, autocast) == ("t5", torch.float16) else {}
    exact = gradients(tiny(model_type, device, dtype, **smooth).double())
    stock = gradients(tiny(model_type, device, dtype, **smooth), autocast)
    ours = gradients(patch_model(tiny(model_type, device, dtype, **smooth)), autocast)
    assert_gradients_as_accurate(ours, stock, exact, precision)


@pytest.mark.parametrize("model_type", ["t5", "mt5", "qwen3", "gemma2", "phi3"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_with_dropout_and_checkpointing(device, model_type, reentrant):
    overrides = {"resid_pdrop": 0.1} if model_type == "phi3" else {}
    stock, ours = (tiny(model_type, device, **overrides).train() for _ in range(2))
    calls = []
    for model in (stock, ours):
        for module in filter(is_attention, model.modules()):
            module.dropout = 0.0  # each of SDPA's kernels draws its own mask
        if not reentrant:  # Only under that kind does a program draw stock's masks.
            without_dropout(model)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        first = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
        first.register_forward_pre_hook(lambda *_, model=model: calls.append(model))
    torch.testing.assert_close(gradients(patch_model(ours)), gradients(stock), atol=2e-3, rtol=2e-3)
    assert calls.count(ours) == calls.count(stock) == (1 if reentrant is None else 2)


@pytest.mark.parametrize("model_type", ["t5", "qwen3"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights(device, model_type, patch_first, monkeypatch):
    stock, model = tiny(model_type, device, torch.bfloat16), tiny(model_type, dtype=torch.bfloat16)
    inputs = tiny_models.inputs(stock, padded=True)
    model = accelerate.cpu_offload(patch_model(model) if patch_first else model, torch.device(device))
    model = model if patch_first else patch_model(model)
    assert patch_report(model).backend == ("cuda" if device == "cuda" else "torch")
    seen, exact = [], logits(copy.deepcopy(stock).double(), padded=True)
    monkeypatch.setattr("fastpatch.patching.rules.norm.normalize", lambda *args: seen.append(1) or normalize(*args))
    with torch.no_grad():
        assert_as_accurate(model(**inputs).logits, stock(**inputs).logits, exact)
        assert len(seen) == sum(entry.kind == "rms_norm" for entry in patch_report(model).patched) > 0
        assert torch.equal(unpatch_model(model)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_applies_and_trains(device, patch_first):
    def adapted(model):
        torch.manual_seed(0)
        saved = ["post_attention_layernorm", "q_norm"]
        config = peft.LoraConfig(target_modules="all-linear", modules_to_save=saved, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data.mul_(1.5)
        return model

    stock = adapted(tiny("qwen3", device))
    ours = adapted(patch_model(tiny("qwen3", device))) if patch_first else patch_model(adapted(tiny("qwen3", device)))
    assert any("modules_to_save" in entry.name for entry in patch_report(ours).patched)
    torch.testing.assert_close(logits(ours), logits(stock), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(ours), gradients(stock), atol=2e-3, rtol=2e-3)
    with ours.disable_adapter():
        torch.testing.assert_close(logits(ours), logits(tiny("qwen3", device)), atol=1e-4, rtol=1e-4)


@pytest.fixture
def mesh(device, tmp_path):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def test_dtensor_input_and_weight(device, mesh):
    stock, x = tiny("llama", device).model.norm, torch.randn(4, 128, device=device)
    ours = distribute_module(patch_model(copy.deepcopy(stock)), mesh)
    torch.testing.assert_close(ours(distribute_tensor(x, mesh, [Replicate()])).full_tensor(), stock(x))


@pytest.mark.parametrize("patch_first", [False, True])
def test_unpatching_leaves_fsdp_in_place(device, mesh, patch_first):
    model, expected = tiny("llama", device), logits(tiny("llama", device))
    modules = [model.model.norm, *model.model.layers]
    if patch_first:
        patch_model(model)
    for module in [*modules, model]:
        fully_shard(module, mesh=mesh)
    if not patch_first:
        patch_model(model)
    assert isinstance(modules[0], swap.Patched)
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
    unpatch_model(model)
    assert all(isinstance(module, FSDPModule) and not isinstance(module, swap.Patched) for module in modules)
    assert torch.equal(logits(model), expected)

"""A program's backward half: stock's gradients from one node, which saves little."""

import copy
import warnings

import peft
import pytest
import torch
from quantised import four_bit
from transformers.models.llama.modeling_llama import LlamaMLP

import half_products
from fastpatch import patch_model, patch_report
from fastpatch.compat import modeling
from fastpatch.ops.core import launch_list
from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.ops.linear import adapters, unpack
from fastpatch.ops.linear.linear import linear
from fastpatch.programs.backward import node, torch_steps
from pass_cases import pair as any_pair
from pass_cases import text, with_seeded_masks
from steps import assert_as_accurate_a_step, assert_gradients_as_accurate, assert_same_step, step
from support import launched_kernels, tiny
from tape import as_torchs


@pytest.fixture(autouse=True)
def halves_run(monkeypatch, replay_on_cpu):
    """Has an item for each backward half that autograd has run."""
    calls, real = [], node.ProgramFunction.backward
    monkeypatch.setattr(node.ProgramFunction, "backward", staticmethod(lambda *args: calls.append(1) or real(*args)))
    return calls


def pair(model_type, device, dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **overrides).train()
    return patch_model(copy.deepcopy(stock), cuda_graphs=False), stock


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {"mlp_bias": True}), ("phi3", {}), ("gemma2", {})])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_gradient(device, halves_run, model_type, overrides, reentrant):
    models = pair(model_type, device, **overrides)
    for model in models if reentrant is not None else ():
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*models)
    assert len(halves_run) >= 2


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_half_types(device, halves_run, autocast):
    assert_as_accurate_a_step(*pair("llama", device, torch.float32 if autocast else torch.bfloat16), autocast)
    assert len(halves_run) >= 2


def test_the_product_is_not_held(device):
    def held(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
            layer(torch.randn(1, 7, 128, device=device))
        return sizes.count(7 * layer.intermediate_size)

    assert [held(model.model.layers[0].mlp) for model in pair("llama", device)] == [2, 4]


def test_a_hooked_or_frozen_projection(device):
    models, seen = pair("llama", device), []
    for model in models:
        first, second = (layer.mlp.down_proj for layer in model.model.layers)
        first.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
        second.requires_grad_(False)
    assert_same_step(*models)
    assert seen == [torch.Tensor] * 2


def with_lora(model, rank=16, dropout=0.1, targets="all-linear"):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, target_modules=targets, lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    ("rank", "targets", "autocast", "is_quantised"),
    [(16, "all-linear", torch.bfloat16, False), (4, ["q_proj", "v_proj"], None, False), (24, "all-linear", None, True),
     (8, ["k_proj", "up_proj"], torch.bfloat16, True)],
)  # fmt: skip
def test_lora_with_dropout_on_plain_and_four_bit_weights(device, rank, targets, autocast, is_quantised, monkeypatch):
    def built():
        model, exact = (tiny("qwen2", device, torch.bfloat16) for _ in range(2))
        if is_quantised:
            four_bit(model, exact)
        return with_lora(model, rank, targets=targets), with_lora(exact, rank, targets=targets).float()

    ours, (stock, exact), calls = patch_model(built()[0], cuda_graphs=False), built(), []
    for owner, name in (adapters, "backward"), (unpack, "_unpack"):
        op = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, op=op, name=name: calls.append(name) or op(*args))
    with half_products.through_fp32():
        expected = step(with_seeded_masks(stock), autocast=autocast)[1], step(with_seeded_masks(exact))[1]
    assert_gradients_as_accurate(step(ours, autocast=autocast)[1], *expected, torch.bfloat16)
    assert "backward" in calls and ("_unpack" in calls) == is_quantised and not patch_report(ours).programs.refused


@pytest.mark.gpu
def test_a_layer_is_one_node_on_our_kernels(halves_run):
    model = patch_model(with_lora(tiny("llama", "cuda", torch.bfloat16)), cuda_graphs=False)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), launched_kernels() as names:
        step(model, use_cache=False)
    assert len(halves_run) == 2 and {"project_to_rank", "expand_from_rank", "adapter_gradients"} <= set(names)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("kind", ["llama", "llama with LoRA", "qwen3", "bert"])
def test_launch_lists_run_both_halves_and_change_no_bit(kind, checkpoints, monkeypatch):
    dtype, head = (torch.float32, "ForMaskedLM") if kind == "bert" else (torch.bfloat16, "ForCausalLM")
    model = any_pair("cuda", kind.split()[0], head, dtype)[1].train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = patch_model(with_lora(model) if "LoRA" in kind else model, cuda_graphs=False)
    options, runs, run = {"autocast": torch.bfloat16, "use_cache": False}, [], LaunchList.run
    for _ in range(2):
        step(model, **options)
    monkeypatch.setattr(LaunchList, "run", as_torchs(lambda *args: runs.append(run(*args)) or runs[-1]))
    found = step(model, **options)[1]
    unlisted = int("LoRA" in kind and not checkpoints)  # The first norm has no gradient, and lies outside the node.
    assert len(runs) >= 4 and runs.count(None) <= unlisted, [bool(x) for x in runs]
    monkeypatch.setattr(LaunchList, "run", as_torchs(lambda *_: None))
    torch.testing.assert_close(found, step(model, **options)[1], atol=0, rtol=0)


def test_a_checkpoint_does_not_make_the_last_product_again(device, fused_products):
    model, inputs = pair("llama", device)[0], text(device) | {"use_cache": False}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):
        loss = model(**inputs).logits.sum()
        fused_products.clear()
        loss.backward()
    assert len(fused_products) == 2 * 3


@pytest.fixture
def fused_products(monkeypatch):
    calls, choose = [], linear.choose
    monkeypatch.setattr(linear, "choose", lambda *_: lambda *args: calls.append(1) or choose(*args)(*args))
    monkeypatch.setattr(launch_list, "MOST_BYTES", -1)
    return calls


BETWEEN = {
    "a half that is unread": lambda y: y.chunk(2, -1)[0].repeat(1, 1, 2),
    "splits and joins": lambda y: torch.cat(y.tensor_split([7, 100], dim=2)[::-1], dim=-1),
    "slices": lambda y: torch.cat([y[..., 1::2], -y[:, :, None, ::2].squeeze(2)], -1),
    "permutations": lambda y: (
        y.unflatten(-1, (4, -1)).permute(3, 0, -3, 2).contiguous().permute((1, 2, 0, 3)).flatten(2)
    ),
    "broadcasts": lambda y: y * y[:, :1] + y[..., :1].expand(y.shape) / 3,
    "functions": lambda y: y.sigmoid() * torch.tanh(y) + torch.nn.functional.softplus(y) * y.neg().tanh().exp(),
    "a sum into a view": lambda y: ((z := torch.zeros_like(y)).flatten(1).add_((y + y).flatten(1)), z)[1],
    "a choice by scores": lambda y: y.gather(-1, (y + y).mul_(2).argsort(-1)),
    "a change in place": lambda y: (y * 2).view(-1, y.shape[-1]).relu_().view(y.shape) + y,
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_torchs_functions_between_our_ops(device, between, monkeypatch):
    between = as_torchs(between)
    monkeypatch.setattr(LlamaMLP, "forward", as_torchs(lambda self, x: self.down_proj(between(self.up_proj(x)))))
    ours, stock = pair("llama", device)
    assert_same_step(ours, stock)
    assert not patch_report(ours).programs.refused


def test_a_wrong_backward_half_is_caught_before_a_caller_sees_it(device, monkeypatch):
    monkeypatch.setattr(torch_steps, "_of_arithmetic", lambda *_: ["{0}", "(2 * {0})"])
    ours, stock = pair("llama", device)
    assert_same_step(ours, stock)
    assert "differs from autograd" in str(patch_report(ours).programs.refused)


def test_the_caller_may_change_a_layers_input_and_result_in_place(device):
    grads = []
    for model in pair("llama", device):
        mlp, leaf = model.model.layers[0].mlp.requires_grad_(False), torch.ones(2, 5, 128, device=device).cumsum(1)
        x = leaf.requires_grad_().sin()
        x += mlp(x).mul_(2)
        grads.append(torch.autograd.grad(x.square().sum(), leaf))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_a_weight_that_has_changed_since_the_forward_pass_is_refused_as_in_stock(device):
    for model in pair("llama", device):
        loss = model(**text(device)).logits.sum()
        model.model.layers[1].mlp.up_proj.weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_cached_keys_have_their_whole_gradient_and_can_be_the_only_root(device):
    found = []
    for model in pair("llama", device):
        torch.manual_seed(0)
        output = model(**text(device), use_cache=True)
        keys = modeling.cache_among(dict(output)).layers[1].keys
        (of_keys,) = torch.autograd.grad(output.logits.sin().sum(), keys, retain_graph=True)
        keys.sin().sum().backward()
        found.append(
            (of_keys, {name: x.grad for name, x in model.named_parameters() if "1.self_attn.v" in name or "k_" in name})
        )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:fastpatch is using PyTorch")
def test_second_derivatives_and_batched_gradients_repeat_the_dropout(device):
    ours, stock = (with_lora(tiny("llama", device, attn_implementation="eager")) for _ in range(2))
    found = []
    for model in patch_model(ours, cuda_graphs=False), with_seeded_masks(stock):
        torch.manual_seed(0)
        losses = model(**text(device), use_cache=False).logits.sin().mean((1, 2))
        weights = [x for x in model.parameters() if x.requires_grad]
        batched = torch.autograd.grad(losses, weights, torch.eye(2, device=device), True, is_grads_batched=True)
        slopes = torch.autograd.grad(losses.sum(), weights, create_graph=True)
        found.append((batched, torch.autograd.grad(sum(x.square().sum() for x in slopes), weights)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-2)
    assert not patch_report(ours).programs.refused

"""Models with hub kernels, as from_pretrained leaves them on a GPU. PyTorch layers stand in for the real ones."""

import collections
import contextlib
import copy
import pickle
import sys

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import tiny_models
from calls import assert_same
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.patching.programs.watchers import ProgramUse, programs
from fastpatch.patching.swap import has_foreign_forward
from support import logits, tiny
from tape import as_torchs

pytestmark = pytest.mark.skipif(
    not (hasattr(transformers.PreTrainedModel, "kernels_mode") and transformers.utils.is_kernels_available()),
    reason="this transformers puts no hub kernels on a model by default",
)
ran = collections.deque()  # calls of the hub's layers.


class Norm(nn.Module):
    def forward(self, hidden_states):
        ran.append("norm")
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    def forward(self, input):
        ran.append("activation")
        return input * input.sigmoid()


class TanhGelu(nn.Module):
    def forward(self, input):
        ran.append("activation")
        return F.gelu(input, approximate="tanh")


class QuickGelu(nn.Module):
    def forward(self, input):
        ran.append("activation")
        return F.silu(1.702 * input) / 1.702


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        ran.append("rotary")
        half = q.shape[-1] // 2
        signed = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        return tuple(x * cos[:, None] + x.roll(half, -1) * signed[:, None] for x in (q, k))


LAYERS = {"RMSNorm": Norm, "SiLU": Silu, "NewGELU": TanhGelu, "QuickGELU": QuickGelu, "rotary_pos_emb": Rotary}


@pytest.fixture(autouse=True)
def offline_hub(monkeypatch, replay_on_cpu):
    """Maps our layers to the CPU, and loads them in place of those that transformers maps to a GPU."""
    import kernels
    from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

    defaults = get_kernel_mapping_transformers()
    repositories = {name: next(iter(defaults[name]["cuda"].values())) for name in LAYERS}
    layers = {repository.layer_name: LAYERS[name] for name, repository in repositories.items()}

    def load(repository):
        if repository.layer_name not in layers:
            raise FileNotFoundError(repository.layer_name)
        return layers[repository.layer_name]

    for layer in LAYERS.values():  # a hub's code is a library's, and not the user's
        monkeypatch.setattr(layer, "forward", as_torchs(layer.forward))
    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    monkeypatch.setattr(sys.modules[kernels.LayerRepository.__module__], "_CACHED_LAYER", {})
    with kernels.use_kernel_mapping({name: {"cpu": repository} for name, repository in repositories.items()}):
        yield


def kernelised(model_type="llama", **overrides):
    model = tiny(model_type, **overrides)
    model.set_use_kernels(True)
    return model


class Steps(TorchFunctionMode):
    """Lists the torch functions that are called."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def hub_calls(model, expected=None):
    """How often each hub layer runs in one forward, whose result must be `expected`."""
    ran.clear()
    with programs(ProgramUse.OFF):  # A program would run a hub layer's operators without its Python.
        result = logits(model)
    calls = dict(collections.Counter(ran))
    if expected is not None:
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    return calls


ALL_OF_LLAMA = {"norm": 5, "activation": 2, "rotary": 2}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("llama", {}), ("qwen3", {}), ("gpt2", {}), ("mt5", {}), ("mt5", {"feed_forward_proj": "gated-silu"})],
)
def test_a_patched_model_runs_the_same_steps_as_without_hub_kernels(model_type, overrides):
    model = kernelised(model_type, **overrides)
    assert hub_calls(model)
    runs = []
    for patched in map(patch_model, (model, tiny(model_type, **overrides))):
        with Steps() as steps:
            result = logits(patched)
        runs.append((steps.names, result.tolist(), patch_report(patched)))
    assert runs[0] == runs[1] and not hub_calls(model)


def test_the_patches_outlast_train_and_eval_and_unpatching_gives_the_hubs_back():
    model, expected = kernelised(), logits(tiny("llama"))
    before = [{name: x for name, x in vars(module).items() if name != "_modules"} for module in model.model.modules()]
    report = patch_report(patch_model(model))
    for switch in (model.train, model.eval, lambda: patch_model(model)):
        switch()
        assert not hub_calls(model, expected) and patch_report(model) == report
    assert hub_calls(unpatch_model(model), expected) == ALL_OF_LLAMA
    for state, module in zip(before, model.model.modules(), strict=True):
        assert state.keys() == vars(module).keys() - {"_modules"}
        assert state.get("forward") == vars(module).get("forward")


def test_unpatching_follows_what_was_chosen_while_patched():
    model = patch_model(tiny("llama"))
    model.use_kernels = True
    assert not hub_calls(model) and hub_calls(unpatch_model(model)) == ALL_OF_LLAMA
    patch_model(model).use_kernels = False
    assert not hub_calls(unpatch_model(model))


@pytest.mark.parametrize(
    ("overrides", "options", "left"),
    [
        ({"hidden_act": "quick_gelu"}, {}, {"activation": 2}),
        ({}, {"kinds": ["rms_norm", "residual"]}, {"activation": 2, "rotary": 2}),
        ({}, {"exclude": ["*.act_fn", "*.0.post_attention_layernorm"]}, {"activation": 2, "norm": 1}),
    ],
)
def test_the_hubs_kernel_stays_where_there_is_no_patch(overrides, options, left):
    model = patch_model(kernelised(**overrides), **options).train().eval()
    assert hub_calls(model, logits(tiny("llama", **overrides))) == left
    assert not any(map(has_foreign_forward, model.modules())), "that would keep generate from replaying"


def test_a_changed_norm_goes_back_to_the_hubs_kernel():
    ours, stock = patch_model(kernelised()), tiny("llama")
    ours.model.norm.variance_epsilon = stock.model.norm.variance_epsilon = 0.5
    assert hub_calls(ours, logits(stock)) == {"norm": 1}


def test_a_users_forward_over_the_hubs_is_not_taken_for_it():
    ours, stock = kernelised(), tiny("llama")
    for model in (ours, stock):
        layer = model.model.layers[0]
        for module in (layer.post_attention_layernorm, layer.mlp.act_fn):
            module.forward = (lambda self, x: x.tanh()).__get__(module)
        for function in layer.self_attn._kernel_funcs.values():
            function.register_forward_hook(lambda _, args, out: (out[0], 2 * out[1]))
    assert hub_calls(patch_model(ours), logits(stock)) == {"rotary": 1}


@pytest.mark.parametrize("patch_first", [False, True])
def test_under_accelerates_hooks(patch_first):
    model, expected = kernelised(), logits(tiny("llama"))
    with contextlib.ExitStack() as later:
        patch_model(model) if patch_first else later.callback(patch_model, model)
        accelerate.hooks.add_hook_to_module(model.model.norm, hook := accelerate.hooks.ModelHook())
    hook.post_forward = lambda _, out: 2 * out
    assert not hub_calls(model.train().eval(), 2 * expected)
    assert hub_calls(unpatch_model(model), 2 * expected) == ALL_OF_LLAMA


def test_copies():
    model, expected = patch_model(kernelised()), logits(tiny("llama"))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert patch_report(twin) == patch_report(model) and not hub_calls(twin.train().eval(), expected)
        assert hub_calls(unpatch_model(twin), expected) == ALL_OF_LLAMA


def test_if_the_librarys_internals_are_gone_its_kernels_stay(monkeypatch):
    import kernels

    model = kernelised()
    monkeypatch.delattr(sys.modules[kernels.LayerRepository.__module__], "_CACHED_LAYER")
    assert hub_calls(patch_model(model), logits(tiny("llama"))) == ALL_OF_LLAMA
    assert "its forward was replaced on the instance" in str(patch_report(model))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "quick_gelu"])
def test_the_default_load_on_a_gpu_replays(tmp_path, activation):
    tiny("llama", hidden_act=activation).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    assert hub_calls(model) == ALL_OF_LLAMA
    options = {**tiny_models.inputs(model), "min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    expected = model.generate(**options)
    patch_model(model).train().eval()
    assert hub_calls(model) == ({} if activation == "silu" else {"activation": 2})
    assert torch.equal(model.generate(**options), expected) and patch_report(model).replayed
    assert hub_calls(unpatch_model(model)) == ALL_OF_LLAMA


def test_a_hub_kernel_that_stays_is_replayed(replay_on_cpu):
    ours, stock = patch_model(kernelised(hidden_act="quick_gelu")), tiny("llama", hidden_act="quick_gelu")
    for _ in range(2):
        assert_same(ours.train().eval(), stock)
    assert patch_report(ours).replay_reason == "9 steps were replayed" and hub_calls(ours) == {"activation": 2}


@pytest.mark.usefixtures("replay_on_cpu")
def test_a_hub_layer_that_a_patch_stands_for_runs_in_no_check_of_a_step():
    """Whatever its code is, it then keeps no later size from following the first."""
    ours = patch_model(kernelised())
    ran.clear()
    for rows in 2, 3:
        assert_same(ours, tiny("llama"), rows=rows)
    assert not ran and patch_report(ours).replays["generate"].recordings == 2

"""The fusions inside a layer: who gets them, that they run, and when they stand down."""

import collections
import copy
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.compat import experts
from fastpatch.patching.rules.experts import PatchedExperts
from support import assert_as_accurate, launched_kernels, logits, tiny

LLAMA = {"gate": 2, "rope": 2, "add, norm": 2}
GEMMA = {"gate": 2, "norm, add": 4}
FUSIONS = {  # in two layers
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi3", "granite", "glm", "ernie4_5"], LLAMA),
    "qwen3": {"gate": 2, "rope, each head": 2, "add, norm": 2},
    "gemma2": GEMMA | {"rope": 2},
    "gemma3_text": GEMMA | {"rope, each head": 2},
    "olmo2": GEMMA | {"rope, all heads": 2},
    "mixtral": LLAMA,
    "qwen2_moe": LLAMA | {"gate": 4},  # with its shared expert
    "gpt_oss": {"rope": 2, "add, norm": 2},
    "cohere": {"gate": 2, "rope": 2},
    "gpt_neox": {"rope": 2},
    "t5": {"add, norm": 2},  # With its cache, a block of the decoder leaves the programs to its parts.
    **{name: {"gate": 4, "add, norm": 2} for name in ("mt5", "umt5")},
}


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", FUSIONS)
def test_each_family_gets_all_that_apply(device, fused, model_type):
    stock = tiny(model_type, device, torch.bfloat16)
    ours = patch_model(copy.deepcopy(stock))
    expected = Counter(FUSIONS[model_type])
    # A program calls such experts whole, and on our kernel their gate is the epilogue of a product.
    on_our_kernel = sum(isinstance(x, PatchedExperts) and not x.obstacle() for x in ours.modules())
    expected -= {"gate": max(sum(map(experts.chooses_by_length, stock.modules())), on_our_kernel)}
    assert fused.of(lambda: logits(ours)) == expected
    exact = copy.deepcopy(stock).float()
    assert_as_accurate(logits(ours), logits(stock), logits(exact))


@pytest.mark.gpu
def test_the_profiler_sees_each_fusion_forward_and_backward():
    model = patch_model(tiny("qwen3", "cuda", torch.bfloat16))
    model(**tiny_models.inputs(model))  # A first call runs one layer several times, to trace it.
    with launched_kernels() as forward:
        out = model(**tiny_models.inputs(model)).logits
    with launched_kernels() as backward:
        out.sum().backward()
    counts = collections.Counter(forward)  # A residual add shares its launch with the norm that follows.
    assert counts["norm"] + counts["residual"] == 5 and counts["rope"] == counts["gated_activation"] == 2
    assert {"norm_backward", "rope", "gated_activation_backward"} <= set(backward)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "olmo2", "glm"])
def test_each_row_keeps_its_own_positions(device, model_type):
    stock, positions = tiny(model_type, device), torch.randint(400, (2, 16), device=device)
    assert_same(*(logits(m, True, position_ids=positions)[:, 5:] for m in (patch_model(copy.deepcopy(stock)), stock)))


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "olmo2", "phi3", "mt5"])
def test_a_hook_on_any_module_sees_what_it_would_in_stock(device, model_type):
    stock = tiny(model_type, device)
    ours = patch_model(copy.deepcopy(stock))

    def seen_by_hook(model, name):
        seen = []

        def hook(module, args, kwargs, output):
            values = [*args, *kwargs.values(), *(output if isinstance(output, tuple) else [output])]
            seen.append([value for value in values if isinstance(value, torch.Tensor)])
            return output * 2 if isinstance(output, torch.Tensor) and output.is_floating_point() else None

        with model.get_submodule(name).register_forward_hook(hook, with_kwargs=True):
            return logits(model), seen

    for name, _ in stock.named_modules():
        if ".0" in name and "block.1" not in name and "layers.1" not in name:
            torch.testing.assert_close(seen_by_hook(ours, name), seen_by_hook(stock, name), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["qwen3", "mt5"])
def test_hidden_states_are_stocks_and_their_recorders_stop_no_fusion(device, fused, model_type):
    stock = tiny(model_type, device)
    ours = patch_model(copy.deepcopy(stock))
    with torch.no_grad():
        outputs = [model(**tiny_models.inputs(model), output_hidden_states=True) for model in (ours, stock)]
    assert_same(*([value for name, value in out.items() if name.endswith("hidden_states")] for out in outputs))
    assert fused.of(lambda: logits(ours)) == FUSIONS[model_type]


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "mt5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_generation(device, model_type, options):
    stock = tiny(model_type, device)
    inputs = {name: x for name, x in tiny_models.inputs(stock, padded=True).items() if name != "decoder_input_ids"}
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True, **inputs, **options}
    assert torch.equal(
        patch_model(copy.deepcopy(stock), cuda_graphs=False).generate(**options), stock.generate(**options)
    )


@pytest.mark.parametrize("model_type", ["qwen3", "mt5"])
def test_a_patched_model_compiles_whole(device, model_type):
    stock = tiny(model_type, device)
    ours = patch_model(copy.deepcopy(stock))
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same(logits(ours, True, use_cache=False)[:, 5:], logits(stock, True)[:, 5:])


def test_changes_after_patching_are_followed(monkeypatch):
    stock = tiny("qwen3")
    ours = patch_model(copy.deepcopy(stock))
    for model in (stock, ours):
        layer = model.model.layers[0]
        layer.mlp.act_fn, layer.post_attention_layernorm = nn.Tanh(), nn.Identity()
        layer.self_attn.k_norm.variance_epsilon = 0.5
    assert_same(logits(ours), logits(stock))
    monkeypatch.setattr(sys.modules[type(stock).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, 2 * k))
    assert_same(logits(ours), logits(stock))
    report = str(patch_report(ours))
    assert "its act_fn changed" in report and "its apply_rotary_pos_emb changed" in report


def test_an_excluded_module_is_not_stepped_over(fused):
    model = patch_model(tiny("qwen3"), exclude=["*.act_fn", "*.k_norm", "*.post_attention_layernorm"])
    assert fused.of(lambda: logits(model)) == {"rope": 2}


class Mlp(nn.Module):
    def __init__(self, body, activation="silu"):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64) for _ in range(3))
        self.act, self.drop, self.body, self.kept = ACT2FN[activation], nn.Dropout(0.5), body, []

    def forward(self, x):
        return self.down(self.body(self, self.gate(x), self.up(x)))


def without_gradient(m, gate, up):
    with torch.no_grad():
        activated = m.act(gate)
    return activated * up


def overwriting(m, gate, up):
    activated = m.act(gate)
    gate.mul_(2)
    return activated * up


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        (lambda m, gate, up: m.act(gate) * up, True),
        (lambda m, gate, up: gate * m.act(up), True),
        (lambda m, gate, up: m.drop(m.act(gate.clamp(max=50)) * up.clamp(-50, 50)) * 3, True),
        (lambda m, gate, up: m.act(gate) * up if gate.abs().max() < 40 else torch.tanh(m.act(gate) / up), False),
        (lambda m, gate, up: m.act(gate).clamp(max=50) * up, False),
        (lambda m, gate, up: F.dropout(m.act(gate), 0.5, m.training) * up, False),
        (lambda m, gate, up: m.act(gate) * up[..., :1], False),
        (lambda m, gate, up: m.kept.append(gate) or m.act(gate) * up, False),
        (without_gradient, False),
        (overwriting, False),
    ],
)
def test_mlps_that_only_look_plain(device, fused, body, fuses):
    stock = Mlp(body).to(device)
    ours = patch_model(copy.deepcopy(stock))
    for scale in (1, 200):
        x, outputs = scale * torch.randn(4, 64, device=device), []
        for model in (ours, stock):
            torch.manual_seed(0)
            with torch.set_grad_enabled({"drop", "dropout"}.isdisjoint(body.__code__.co_names)):  # for stock's masks
                outputs.append(model(x) / scale**2)
        assert_same(*outputs)
    assert len(ours.kept) == len(stock.kept) and bool(fused.of(lambda: ours(x))) == fuses


@pytest.mark.parametrize("name", ACT2FN)
def test_every_activation_of_transformers(device, name):
    stock = Mlp(lambda m, gate, up: m.act(gate) * up, name).to(device, torch.float32)
    ours, x = patch_model(copy.deepcopy(stock)), 30 * torch.randn(64, 64, device=device)
    kinds = {entry.kind for entry in patch_report(ours).patched}
    spelled_out = name in ("gelu_new", "gelu_fast", "gelu_python", "gelu_python_tanh", "gelu_accurate")
    known = spelled_out or name in ("gelu", "gelu_pytorch_tanh", "relu", "silu", "swish")
    assert ("mlp" in kinds, "activation" in kinds) == (known, spelled_out)
    assert_same(ours(x) / 900, stock(x) / 900)
    assert_same(ours.act(x), stock.act(x))
    with torch.autocast(device, torch.bfloat16):
        assert name in ("prelu", "xielu") or ours.act(x.bfloat16()).dtype == stock.act(x.bfloat16()).dtype


class Layer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.mix, self.body = LlamaRMSNorm(64), LlamaRMSNorm(64), nn.Linear(64, 64), body
        nn.init.normal_(self.second.weight)

    def forward(self, x):
        return self.body(self, x)


def adding_in_place(m, x):
    x += m.mix(m.first(x))
    return m.second(x)


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        (lambda m, x: (y := x + m.mix(m.first(x))) - m.second(y) * y.mean(), True),
        (lambda m, x: (m.second(m.mix(m.first(x)) + x), None), True),
        (lambda m, x: m.second(2 * x + m.mix(m.first(x))), True),
        (lambda m, x: {"out": m.second(y := x + m.mix(m.first(x))), "sum": y}, True),
        (lambda m, x: m.second(x[:1] + m.mix(m.first(x))), False),
        (lambda m, x: m.second(torch.add(x, m.mix(m.first(x)), alpha=2)), False),
        (lambda m, x: m.second((x + m.mix(m.first(x))).neg_()), False),
        (adding_in_place, False),
    ],
)
def test_layers_that_only_look_plain(device, fused, body, fuses):
    stock, x = Layer(body).to(device), torch.randn(2, 3, 64, device=device)
    ours = patch_model(copy.deepcopy(stock))
    assert_same(ours(x.clone()), stock(x.clone()))
    assert bool(fused.of(lambda: ours(x.clone()))) == fuses


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, grad: 2 * grad)


class Doubling(nn.Module):
    def forward(self, x):
        return Doubles.apply(x)


class LongLayer(nn.Module):
    """Takes a step of its own on long input."""

    def __init__(self, step, spare=None):
        super().__init__()
        self.first, self.second, self.mix = LlamaRMSNorm(64), LlamaRMSNorm(64), nn.Linear(64, 64)
        self.steps, self.named = nn.Sequential(Doubling(), nn.Tanh()), nn.ModuleDict({"only": Doubling()})
        self.step, self.spare = step, spare

    def through_steps(self, x):
        return self.steps(x)

    def forward(self, x):
        update = self.mix(self.first(x))
        x = x + update
        if x.shape[1] > 20:
            x = self.step(self, x, update)
        return x + self.second(x)


def scaling_in_place(m, x, update):
    update *= 2
    return x


def looping(m, x, update):
    for step in m.steps:
        x = step(x)
    return x


LATER_STEPS = {
    "a method in place": lambda m, x, update: (update.mul_(2), x)[1],
    "an operator in place": scaling_in_place,
    "a keyword in place": lambda m, x, update: (F.relu(update, inplace=True), x)[1],
    "reentrant checkpointing": lambda m, x, _: checkpoint(m.mix, x, use_reentrant=True),
    "an autograd function": lambda m, x, _: Doubles.apply(x),
    "a loop over a Sequential": looping,
    "a member of a Sequential": lambda m, x, _: m.steps[0](x) * len(m.steps),
    "a member of a ModuleDict": lambda m, x, _: m.named["only"](x),
    "a child's forward": lambda m, x, _: m.steps.forward(x),
    "a method": lambda m, x, _: m.through_steps(x),
}


@pytest.mark.parametrize("step", LATER_STEPS.values(), ids=LATER_STEPS)
def test_a_branch_that_the_first_trace_did_not_take(fused, step):
    stock = LongLayer(step)
    ours = patch_model(copy.deepcopy(stock))
    assert fused.of(lambda: ours(torch.randn(2, 3, 64)))
    x, results = torch.randn(2, 30, 64), []
    for model in (ours, stock):
        (out := model(x)).sin().sum().backward()
        results.append([out, *(parameter.grad for parameter in model.parameters())])
    assert_same(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_child_that_changes_an_addend_in_place(mode):
    class Halving(nn.Module):
        def forward(self, x):
            return x.div_(2)

    x = torch.randn(2, 30, 64)
    stock = LongLayer(lambda m, x, update: (m.spare(update), x)[1], nn.ReLU(inplace=True))
    assert_same(patch_model(copy.deepcopy(stock))(x), stock(x))
    stock.spare = Halving()
    ours = patch_model(copy.deepcopy(stock))
    with mode():
        assert_same(ours(x), stock(x))
    assert "residual" in {entry.kind for entry in patch_report(ours).patched}


@pytest.mark.parametrize(
    "change",
    [
        lambda stock: lambda q, k, cos, sin: stock(q, k, cos, sin) if q.shape[2] < 512 else (q, k),
        lambda stock: lambda q, k, cos, sin: stock(q, k, cos, -sin),
        lambda stock: lambda q, k, cos, sin: (stock(q, k, cos, sin)[0], k),
        lambda stock: lambda q, k, cos, sin: stock(q.clamp(-99, 99), k, cos, sin),
        lambda stock: lambda q, k, cos, sin: stock(q, k.detach(), cos, sin),
    ],
)
def test_another_rotation_under_the_same_name_stays_stock(monkeypatch, change):
    model = tiny("llama")
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "apply_rotary_pos_emb", change(source.apply_rotary_pos_emb))
    attentions = [entry for entry in patch_report(patch_model(model)).patched if entry.kind == "attention"]
    assert len(attentions) == 2 and all("with only SDPA replaced, as" in entry.reason for entry in attentions)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "overrides"), [("qwen3", {}), ("mistral", {"sliding_window": 64})])
def test_long_padded_prompts_leave_sdpa(model_type, overrides):
    stock = tiny(model_type, "cuda", torch.bfloat16, **overrides)
    ours, exact = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    mask = torch.arange(600, device="cuda") >= torch.tensor([[0], [333]], device="cuda")
    inputs = {"input_ids": torch.randint(10, 90, (2, 600), device="cuda"), "attention_mask": mask}
    with torch.no_grad():
        ours(**inputs)  # A first call runs one layer several times, to trace it.
    with torch.no_grad(), launched_kernels() as names:
        results = [model(**inputs).logits[mask] for model in (ours, stock, exact)]
    assert sum(name.startswith("attention") for name in names) == 2
    assert_as_accurate(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 96, 256])
@pytest.mark.parametrize(
    ("shape", "causal"), [((4, 2100), True), ((4, 2100), False), ((1, 2100), True), ((2, 100), True), ((3, 5), True)]
)
def test_unpadded_prompts_leave_sdpa_on_hopper(shape, causal, head_size):
    stock = tiny("llama", "cuda", torch.bfloat16, head_dim=head_size, num_attention_heads=4)
    ours, exact = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    tokens = torch.randint(10, 90, shape, device="cuda")
    with torch.no_grad():
        ours(tokens, is_causal=causal)  # A first call runs one layer several times, to trace it.
    with torch.no_grad(), launched_kernels() as names:
        results = [model(tokens, is_causal=causal).logits for model in (ours, stock, exact)]
    assert names.count("attention_wgmma") == 2 * (torch.cuda.get_device_capability()[0] == 9)
    assert_as_accurate(*results)

"""Which of a step's ops share a launch, and that no order of ops can change a result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiny_models
from calls import forced, generate, pair, prompts
from fastpatch import ops, patch_model, patch_report
from fastpatch.generation.fusion import DecodeFusion
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear import matvec
from support import assert_as_accurate


@pytest.fixture
def launches(monkeypatch):
    """Each launch in short: its norm, its layers, its epilogue and its cache write."""
    seen, run = [], matvec.Matvec.run

    def note(launch):
        epilogue = ["", "add", "activate", "gate", "rotate"][launch.epilogue]
        steps = ["norm" * bool(launch.norm), str(len(launch.layers)), epilogue, "cache" * (launch.position is not None)]
        seen.append(" ".join(filter(None, steps)))
        run(launch)

    monkeypatch.setattr(matvec.Matvec, "run", note)
    return seen


MLP = ["norm 2 gate", "1 add"]


@pytest.mark.parametrize(
    ("model_type", "layer"),
    [
        ("llama", ["norm 3 rotate cache", "1 add", *MLP]),
        ("qwen2", ["norm 3 rotate cache", "1 add", *MLP]),
        ("phi3", ["norm 3 rotate cache", "1 add", *MLP]),
        ("qwen3", ["norm 3", "1 add", *MLP]),
        ("mt5", ["norm 3 cache", "1 add", "norm 1", "1 add", *MLP]),
        ("t5", ["norm 3 cache", "1 add", "norm 1", "1 add", "norm 1 activate", "1 add"]),
    ],
)
def test_the_launches_of_a_layer(device, model_type, layer, launches):
    ours = pair(device, model_type, torch.bfloat16)[0]
    generate(ours)
    launches.clear()
    with torch.no_grad():
        next(iter(ours.generate.steps.values()))._forward()
    assert launches[: 2 * len(layer)] == 2 * layer


def normed(x, m):
    return ops.rms_norm(x, m[0].bias)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x, m: [layer(x) for layer in m], ["3", "1"]),
        (lambda x, m: [m[0](x), m[1](-x)], ["1", "1"]),
        (lambda x, m: [m[0](x), m[1](x.neg_())], ["1", "1"]),
        (lambda x, m: [m[0](y := normed(x, m)), m[1](x), y], ["norm 1", "1"]),
        (lambda x, m: [m[0](y := normed(x, m)) + y], ["norm 1"]),
        (lambda x, m: [m[0](x) + m[1](x)], ["2"]),
        (lambda x, m: [(y := m[0](x)) + x, y + 1, y], ["1 add"]),
        (lambda x, m: [torch.add(m[0](x), x, alpha=2), m[0](x) + x[0], m[0](x) + x.float()], ["1", "1", "1"]),
        (lambda x, m: [m[0](x).view(16, 2) + x.view(16, 2), m[0](x).T + x.T], ["1", "1"]),
        (lambda x, m: [gated_activation(*m[0](x).chunk(2, -1)[::-1], 0)], ["2 gate"]),
        (lambda x, m: [gated_activation(y := m[0](x), y, 0)], ["1"]),
        (lambda x, m: [gated_activation(m[0](x), m[1](x), 0), m[2](x)], ["2 gate", "1"]),
        (lambda x, m: [(y := m[0](x))[:, 3:8].relu(), y], ["3 activate"]),
        (lambda x, m: [m[0](x)[:, ::2].relu(), m[0](x)[:1].relu()], ["1", "1"]),
        (lambda x, m: [F.linear(x, m[0].weight * 2), ops.rms_norm(x, m[0].bias * 2)], []),
        (lambda x, m: [normed(x, m)], ["norm 0"]),
    ],
)
@torch.no_grad()
def test_any_order_of_ops_gives_its_own_results(device, step, expected, launches):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)).to(device, torch.half)
    x = torch.randn(2, 16).to(device, torch.half)
    fresh = x.clone()
    with DecodeFusion(layers, poisons=True):
        results = step(fresh, layers)
    torch.testing.assert_close(results, step(x, layers), atol=4e-3, rtol=4e-3)
    assert launches == expected


def test_a_reader_that_torch_cannot_see_is_caught(device):
    class Unseen(nn.Linear):
        def forward(self, x):
            with torch._C._DisableTorchDispatch():
                x = x.clone()
            return super().forward(x)

    ours = pair(device, dtype=torch.bfloat16)[0]
    ours.model.layers[1].mlp.down_proj.__class__ = Unseen
    generate(ours)
    assert patch_report(ours).replay_reason == "a static cache changes its logits"


@pytest.mark.sweep
@pytest.mark.gpu
@pytest.mark.parametrize(("task", "model_type"), tiny_models.architectures())
def test_the_step_logits_of_every_architecture_in_half_precision(task, model_type, launches, record_property):
    try:
        stock = tiny_models.build(task, model_type).to("cuda", torch.half)
        assert stock._can_compile_fullgraph, "it is replayed in fp32 at most"
        inputs, length = prompts(stock, rows=8), 16 * (not stock.config.is_encoder_decoder) + 12
        tokens = torch.randint(10, 90, (8, length), device="cuda")
        expected = [forced(model, tokens, **inputs) for model in (stock, copy.deepcopy(stock).float())]
    except Exception as reason:
        pytest.skip(str(reason))
    ours = patch_model(stock)
    results = [forced(ours, tokens, **inputs), *expected]
    if any(hasattr(module, "experts") for module in ours.modules()):
        # Any rounding sends the odd token to another expert, and one such token would decide the error of so few.
        errors = [(result - results[2]).norm(dim=-1).median() for result in results[:2]]
        assert errors[0] <= 1.25 * errors[1] + 2 * torch.finfo(torch.half).eps * results[2].norm(dim=-1).median()
    else:
        assert_as_accurate(*results, torch.half)
    record_property("replays on the decode kernels", patch_report(ours).replayed and bool(launches))

"""Which of a step's ops share a launch, and that no order of ops can change a result."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused
from torch import nn

from calls import assert_same, generate, pair, recorded_steps
from fastpatch import ops, patch_report
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.attention.new_token import NewToken
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.patterns import many_rows
from tape import as_torchs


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
        ("llama", ["norm 3 rotate", "1 add", *MLP]),
        ("qwen2", ["norm 3 rotate", "1 add", *MLP]),
        ("phi3", ["norm 3 rotate", "1 add", *MLP]),
        ("qwen3", ["norm 3", "1 add", *MLP]),
        ("mt5", ["norm 3", "1 add", "norm 1", "1 add", *MLP]),
        ("t5", ["norm 3", "1 add", "norm 1", "1 add", "norm 1 activate", "1 add"]),
    ],
)
def test_the_launches_of_a_layer(device, model_type, layer, launches):
    ours = pair(device, model_type, torch.bfloat16)[0]
    generate(ours)
    assert launches[: 2 * len(layer)] == 2 * layer and patch_report(ours).replayed


def test_a_step_that_checks_a_draft_has_the_same_launches(device, launches):
    ours, text = pair(device, dtype=torch.bfloat16)[0], torch.arange(10, 200, device=device)[None]
    ours.generate(
        text,
        max_new_tokens=12,
        prompt_lookup_num_tokens=5,
        eos_token_id=None,
        suppress_tokens=[*range(10), *range(200, 256)],
    )
    assert any(step.is_trusted and step.inputs.layout.width == 8 for step in recorded_steps(ours))
    assert set(launches) == {"norm 3 rotate cache", "norm 3 rotate", *MLP, "norm 1"}


def normed(x, m):
    return ops.rms_norm(x, m[0].bias)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x, m: [layer(x) for layer in (*m, m[0])], ["4", "1"]),
        (lambda x, m: [m[0](x), m[1](-x)], ["1", "1"]),
        (lambda x, m: [m[0](x), m[1](x.neg_())], ["1", "1"]),
        (lambda x, m: [m[0](y := normed(x, m)), m[1](x), y], ["norm 1", "1"]),
        (lambda x, m: [m[0](y := normed(x, m)) + y], ["1 add"]),
        (lambda x, m: [m[0](x) + m[1](x)], ["1", "1 add"]),
        (lambda x, m: [(y := m[0](x)) + x, y + 1, y], ["1 add"]),
        (lambda x, m: [torch.add(m[0](x), x, alpha=2), m[0](x) + x[0], m[0](x) + x.float()], ["1", "2"]),
        (lambda x, m: [m[0](x).view(16, 2) + x.view(16, 2), m[0](x).T + x.T], ["2"]),
        (lambda x, m: [gated_activation(*m[0](x).chunk(2, -1)[::-1], 0)], ["2 gate"]),
        (lambda x, m: [gated_activation(y := m[0](x), y, 0)], ["1"]),
        (lambda x, m: [gated_activation(m[0](x), m[1](x), 0), m[2](x)], ["2 gate", "1"]),
        (lambda x, m: [(y := m[0](x))[:, 3:8].relu().sum(1), y], ["3 activate"]),
        (lambda x, m: [m[0](x)[:, ::2].relu().sum(1), m[0](x)[:1].relu()], ["2"]),
        (lambda x, m: [F.linear(x, m[0].weight * 2), ops.rms_norm(x, m[0].bias * 2)], []),
        (lambda x, m: [normed(x, m).sum(1)], []),
        (lambda x, m: [normed(x, m), m[0](x).relu()], ["1 activate"]),
        (lambda x, m: [F.gelu(m[0](x)) * m[1](x)], ["2 gate"]),
        (lambda x, m: [(y := F.gelu(m[0](x))) * m[1](x), y], ["2 activate"]),
        (lambda x, m: [m[1](y := m[0](x).relu()), y], ["1 activate", "1"]),
        (lambda x, m: [(normed(x, m), x.neg_())[0] + x], []),
    ],
)
@torch.no_grad()
def test_any_order_of_ops_gives_its_own_results(device, step, expected, launches):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)).to(device, torch.half)
    x = torch.randn(2, 16).to(device, torch.half)
    fresh = x.clone()
    with fused(device, layers.parameters()):
        results = step(fresh, layers)
    torch.testing.assert_close(results, step(x, layers), atol=4e-3, rtol=4e-3)
    assert launches == expected


def test_a_reader_that_no_capture_sees_is_caught():
    class Unseen(nn.Linear):
        def forward(self, x):
            with torch._C._DisableTorchDispatch():
                x = x.clone()
            return super().forward(x)

    Unseen.forward = as_torchs(Unseen.forward)
    ours = pair("cpu", dtype=torch.bfloat16)[0]
    ours.model.layers[1].mlp.down_proj.__class__ = Unseen
    generate(ours)
    assert patch_report(ours).replay_reason == "a replayed step differs from an eager one"


@pytest.mark.gpu
@pytest.mark.parametrize("target", [lambda x: x, torch.zeros_like, lambda x: x * 2], ids=["input", "zeros", "product"])
def test_nothing_is_left_unwritten_past_a_kernel_that_has_no_operator(target, launches):
    class Unseen(nn.Linear):
        def forward(self, x):
            y = target(x)
            with torch._C._DisableTorchDispatch():
                y.add_(x, alpha=30)
            return super().forward(y)

    target, Unseen.forward = as_torchs(target) if inspect.isfunction(target) else target, as_torchs(Unseen.forward)
    ours, stock = pair("cuda")
    for model in ours, stock:
        model.model.layers[1].mlp.down_proj.__class__ = Unseen
    assert_same(ours, stock)
    assert launches[-5:-1] == launches[:4]


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("reads_the_copy", [False, True])
def test_sdpa_on_repeated_heads_reads_them_in_place(device, queries, masked, reads_the_copy, monkeypatch):
    q, k, v = (
        torch.randn(1, heads, length, 32, device=device).half() for heads, length in [(6, queries), (2, 40), (2, 40)]
    )
    mask = (torch.rand(1, 1, queries, 40, device=device) < 0.7) if masked else None
    heads, real = [], NewToken.attend
    monkeypatch.setattr(
        NewToken,
        "attend",
        lambda *args, **early: heads.append(args[2].shape[1]) or real(*args, **early),
    )

    def step():
        keys, values = (x[:, :, None].expand(1, 2, 3, 40, 32).reshape(1, 6, 40, 32) for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask), keys * 2 if reads_the_copy else None

    with fused(device):
        results = step()
    torch.testing.assert_close(results, step(), atol=4e-3, rtol=4e-3)
    assert heads == [2]


def test_a_copy_that_no_launch_needed_is_made_before_its_source_changes(device):
    x = torch.randn(1, 2, 1, 4, 8, device=device)
    expected = x.expand(1, 2, 3, 4, 8).clone()
    with fused(device):
        repeated = x.expand(1, 2, 3, 4, 8).reshape(1, 6, 4, 8)
        x.zero_()
    assert torch.equal(repeated.view_as(expected), expected)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", ["norm", "linear", "rope+cache_write+decode_attention", "linear", "norm", "linear", "linear"]),
        (
            "gemma3_text",
            [
                "linear",
                "rope+cache_write+decode_attention",
                "linear",
                "norm_then_add",
                "norm",
                "linear",
                "linear",
                "norm_then_add",
            ],
        ),
    ],
)
@pytest.mark.parametrize("rows", [20, 600])
def test_past_the_rows_of_a_matvec_the_norms_and_gates_still_fuse(device, model_type, expected, rows):
    ours, stock = pair(device, model_type)
    assert_same(ours, stock, rows=rows, new=4)
    (launched,) = recorded_steps(ours)[0].precedent.launches
    if device == "cpu" or has_wgmma(0):
        assert " ".join(expected) in " ".join(launched)


def test_without_the_linear_op_an_add_joins_the_norm_after_it(device, monkeypatch):
    monkeypatch.setattr(many_rows, "apply", lambda trace: None)
    ours, stock = pair(device)
    assert_same(ours, stock, rows=600, new=4)
    (launched,) = recorded_steps(ours)[0].precedent.launches
    assert "mm add_then_norm mm mm gated_activation mm" in " ".join(launched)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x, m: [layer(x) for layer in m], "linear linear"),
        (lambda x, m: [F.silu(m[0](x)) * m[1](x)], "linear"),
        (lambda x, m: [gated_activation(*m[0](x).chunk(2, -1)[::-1], 0)], "linear"),
        (lambda x, m: [F.gelu(y := m[0](x)) * m[1](x), y], "linear gated_activation"),
        (lambda x, m: [F.gelu(m[0](x)) * m[1](x.flip(0))], "flip linear linear gated_activation"),
        (lambda x, m: [x + m[1](m[0](x).relu())], "linear linear"),
        (lambda x, m: [(y := m[0](x)) + y], "linear pointwise"),
        (lambda x, m: [m[0](x) + m[1](x) * 2], "linear pointwise"),
        (lambda x, m: [m[0](x) + x[0]], "linear pointwise"),
        (lambda x, m: [m[0](x), m[1](x.mul_(2))], "addmm mul_ linear"),
        (lambda x, m: [F.linear(x, m[0].weight * 2)], "pointwise mm"),
    ],
)
@torch.no_grad()
def test_any_order_of_ops_on_many_rows_gives_its_own_results(device, step, expected):
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4)).to(device, torch.half)
    x = torch.randn(24, 64).to(device, torch.half)
    fresh = x.clone()
    with fused(device, layers.parameters()) as launched:
        results = step(fresh, layers)
    torch.testing.assert_close(results, step(x, layers), atol=4e-3, rtol=4e-3)
    assert " ".join(launched) == expected or (device == "cuda" and not has_wgmma(0))

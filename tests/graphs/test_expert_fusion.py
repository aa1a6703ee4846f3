"""Routers and experts under fusion give what torch gives, in the launches that they should."""

import copy

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from calls import forced, generate, kernels_of_a_step, pair, prompts
from fastpatch import patch_model, patch_report
from fastpatch.compat.experts import reading_in_place
from fastpatch.graphs.capture import trial
from fastpatch.ops.linear.experts import Products, expert_linear
from fastpatch.ops.linear.routing import Routing
from fastpatch.ops.pointwise import program
from support import allowed_error, tiny


@pytest.fixture
def launches(monkeypatch):
    """Each launch in short."""
    seen, route, multiply = [], Routing.run, Products.run

    def note_products(launch):
        parts = {"gate": launch.gated, "sum": launch.weights, "add": launch.total}
        seen.append(" ".join(["products", *(name for name, part in parts.items() if part is not None)]))
        multiply(launch)

    monkeypatch.setattr(Routing, "run", lambda launch: (seen.append("routing"), route(launch)))
    monkeypatch.setattr(Products, "run", note_products)
    return seen


GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
FEW = {"num_experts_per_tok": 2}
BLOCKS = {
    "qwen3_moe": FEW | {"norm_topk_prob": True},
    "mixtral": FEW,
    "olmoe": {"num_experts_per_tok": 1, "hidden_act": "gelu_pytorch_tanh"},
    "granitemoe": FEW,
    "qwen2_moe": FEW,
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "first_k_dense_replace": 0},
    "deepseek_v3": GROUPS,
    "glm4_moe": GROUPS | {"n_group": 1, "topk_group": 1},
    "gpt_oss": FEW,
}


def block_of(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


@pytest.mark.parametrize("model_type", BLOCKS)
@pytest.mark.parametrize("rows", [1, 16])
@torch.no_grad()
def test_a_block_takes_three_launches(device, model_type, rows, launches):
    model = tiny(model_type, device, torch.half, **BLOCKS[model_type])
    for x in *block_of(model).parameters(), *block_of(model).buffers():
        x.normal_(std=0.15)
    block, weights = block_of(reading_in_place(model, bool, {})), list(model.parameters())
    x = torch.randn(rows, 1, model.config.hidden_size).to(device, torch.half)
    launches.clear()
    with fused(device, weights):
        result = block(x)
    assert launches == ["routing", "products gate", "products sum"]
    torch.testing.assert_close(result, block_of(model)(x), atol=2e-2, rtol=1e-2)
    # A trial looks at each index before it is used.
    torch.testing.assert_close(
        trial(lambda: block(x), x.device, lambda: fused(device, weights)), result, atol=0, rtol=0
    )


@torch.no_grad()
def test_many_experts_take_more_rows(device, launches):
    model = tiny("qwen3_moe", device, torch.half, num_experts=48, **FEW)
    block, x = block_of(reading_in_place(model, bool, {})), torch.randn(40, 1, 128).to(device, torch.half)
    launches.clear()
    with fused(device, list(model.parameters())):
        result = block(x)
    assert launches == ["routing", "products gate", "products sum"]
    torch.testing.assert_close(result, block_of(model)(x), atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_replayed_step_is_as_accurate_as_stock(device, model_type, launches):
    ours, stock = pair(device, model_type, torch.bfloat16, **BLOCKS[model_type])
    inputs, tokens = prompts(stock, rows=8), torch.randint(10, 90, (8, 22), device=device)
    before = copy.deepcopy(vars(ours.config))
    result, rounded, exact = (forced(x, tokens, **inputs)[1:] for x in (ours, stock, copy.deepcopy(stock).float()))
    # By the median: any rounding sends the odd token to another expert.
    errors = [(x - exact).norm(dim=-1).median() / exact.norm(dim=-1).median() for x in (result, rounded)]
    assert errors[0] <= allowed_error(errors[1], torch.bfloat16)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason
    assert "products gate" in launches and vars(ours.config) == before
    assert model_type == "deepseek_v3" or "products sum add" in launches
    if device == "cuda":
        names = kernels_of_a_step(ours)
        assert names.count("experts") == 2 * names.count("routing") > 0


def test_more_rows_than_the_kernel_takes_still_replay(device, launches):
    ours, _ = pair(device, "mixtral", torch.bfloat16, **FEW)
    generate(ours, new=5, rows=17)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason
    assert "products gate" not in launches


def test_experts_stay_stock_if_transformers_computes_something_else(device, monkeypatch):
    model, stock = tiny("mixtral", device, torch.bfloat16, **FEW), ALL_EXPERTS_FUNCTIONS["batched_mm"]

    def count_in_place():
        return sum(vars(x).get("_fastpatch_reads_in_place", False) for x in reading_in_place(model, bool, {}).modules())

    assert count_in_place() == len(model.model.layers)
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "batched_mm", lambda *args: stock(*args) * 1.1)
    assert count_in_place() == 0


@pytest.mark.parametrize(
    ("dtype", "implementation", "width", "reason"),
    [
        (torch.half, "grouped_mm", 64, None),
        (torch.half, "eager", 64, "they run on eager"),
        (torch.float32, "batched_mm", 64, "float16"),
        (torch.half, "batched_mm", 20, "multiples of 8"),
    ],
)
def test_the_report_lists_only_experts_that_stay_stock(dtype, implementation, width, reason):
    model = tiny("qwen3_moe", dtype=dtype, moe_intermediate_size=width)
    model.set_experts_implementation(implementation)
    listed = [entry.reason for entry in patch_report(patch_model(model)).left_stock]
    assert all(reason in entry for entry in listed) and len(listed) == (2 if reason else 0)


@pytest.mark.parametrize(("experts", "count"), [(8, 2), (128, 8), (1000, 1000), (512, 10)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ties_and_nan_are_ranked_as_on_a_gpu(device, experts, count, dtype, launches):
    logits = torch.randn(16, experts).mul(4).round().to(device, dtype)
    logits[0], logits[1, 1::3], logits[2, 2:] = 0, torch.nan, -torch.inf
    with fused(device):
        values, chosen = logits.topk(count)
    expected = logits.cpu().sort(descending=True, stable=True)
    torch.testing.assert_close(values.cpu(), expected.values[:, :count], atol=0, rtol=0, equal_nan=True)
    assert torch.equal(chosen.cpu(), expected.indices[:, :count]) and "routing" in launches
    if device == "cuda":
        assert torch.equal(chosen.sort().values, logits.topk(count).indices.sort().values)


# Each takes the logits, their softmax, and its two largest with their places. Those that one launch holds come first.
HELD = [
    lambda x, p, v, i: [v.div_(v.sum(1, keepdim=True) + 0.5), v * 2.5, v.half()],
    lambda x, p, v, i: [v + 1, v.mul_(3), v + 1, v.mul_(v)],
    lambda x, p, v, i: [
        (p + x[0]) * x[1].view(4, 1) / x.half(),
        p * x[0, 0],
        p.clamp(0.2),
        p.bfloat16().clamp(max=0.3),
    ],
    lambda x, p, v, i: [p.view(4, 2, 2).topk(1), p.sum(-1), p.view(4, 2, 2).sum(2), p.view(4, 2, 2).max(2)],
    lambda x, p, v, i: [p * x.sum(1), v * x[3][i], x.gather(1, i).sigmoid(), p.max(1, keepdim=True)],
    lambda x, p, v, i: [p.masked_fill(~torch.zeros_like(p).scatter_(1, i, 1).bool(), -torch.inf)],
    lambda x, p, v, i: [p + v[:, :, None].expand(4, 2, 2).reshape(4, 4), p.scatter_(1, i, 0.25)],
]
OTHERS = [
    lambda x, p, v, i: [
        p * p.sum(1),
        p * p[2],
        p.view(2, 8).softmax(1),
        p.view(4, 2, 2).softmax(-1),
        p.view(8, 2).sum(1),
    ],
    lambda x, p, v, i: [p.sum(0), p.softmax(0), p.T * 2, p.topk(2, largest=False), p.topk(2, 0), p[:, 1:].sum(1)],
    lambda x, p, v, i: [torch.add(p, p, alpha=2), p.div(0.1, rounding_mode="floor"), p.double(), p.long(), p.bool()],
    lambda x, p, v, i: [
        i.clamp(1, 2),
        i + 1,
        i * 0.5,
        i.clamp(0.5),
        i.sum(1),
        i.sigmoid(),
        i.float(),
        x[i],
        x[0][i - 4],
    ],
    lambda x, p, v, i: [
        x.gather(0, i),
        x.gather(1, i[:2]),
        x.gather(1, 3 - i),
        x.tanh().softmax(1),
        p.half() * x[0, 0],
    ],
    lambda x, p, v, i: [p.masked_fill(x[0] > 0, -torch.inf), p[:2].mul_(2), v.view(2, 4).div_(x[:2]), p.T.div_(3)],
    lambda x, p, v, i: [sum([p] * 60), x.zero_()],
    lambda x, p, v, i: [x.mul_(2), p + x, (p * x).sum(1)],
    lambda x, p, v, i: [p.repeat(5, 1).softmax(1), p.view(2, 2, 4) * x[:2], p.view(2, 2, 4) * x[0].view(2, 2, 1)],
]


@pytest.mark.parametrize("step", HELD + OTHERS)
@pytest.mark.parametrize("has_experts", [True, False])
def test_any_routing_gives_its_own_results(device, step, has_experts, launches, monkeypatch):
    x, rows, weight = (torch.randn(shape, device=device) for shape in [(4, 4), (4, 8), (4, 8, 8)])
    rows, weight, fresh, interpret = rows.half(), weight.half(), x.clone(), program.run
    monkeypatch.setattr(program, "run", lambda programs: (launches.append("pointwise"), interpret(programs)))

    def route(x):
        values, index = (probabilities := x.softmax(1)).topk(2)
        return step(x, probabilities, values, index), values, index

    with fused(device, [weight]):
        results = route(fresh)
        product = expert_linear(rows, results[2], weight, None, None, False) if has_experts else None
    torch.testing.assert_close(results, route(x))
    assert product is None or product.isfinite().all()
    assert not (has_experts and step in HELD) or launches == ["routing", "products"]


def swish(gate, other):
    return gate * (other * 1.7).sigmoid()


@pytest.mark.parametrize(
    ("gate", "is_fused"),
    [
        (lambda y: F.silu(y[:, :8]) * y[:, 8:], True),
        (lambda y: y[:, 1::2] * F.gelu(y[:, ::2]), True),
        (lambda y: F.silu(y[:, :8]).clamp(max=0.5) * y[:, 8:].clamp(-1, 2), True),
        (lambda y: (y[:, 1::2].clamp(min=-1) + 1) * swish(*[y[:, ::2].clamp(max=1)] * 2), True),
        (lambda y: swish(y[:, :8], y[:, :8]) * y[:, 8:], True),
        (lambda y: swish(y[:, :8].clamp(max=1), y[:, :8]) * y[:, 8:], False),
        (lambda y: swish(y[:, :8], y[:, 8:]) * y[:, 8:], False),
        (lambda y: F.silu(y[:, 8:]) * y[:, :8], False),
        (lambda y: F.gelu(y[:, :8]) * y[:, 1::2], False),
        (lambda y: F.silu(y[:, :8].clamp(0, 1)) * y[:, 8:], False),
        (lambda y: F.silu(y[:, :8]) * (y[:, 8:] + 1).clamp(max=1), False),
        (lambda y: F.silu(y[:, :8]) * y[:1, 8:], False),
        (lambda y: F.silu(y[:, :8]) * torch.add(y[:, 8:], 1, alpha=2), False),
        (lambda y: F.silu(y[:, :8].mul_(2)) * y[:, 8:], False),
        (lambda y: F.relu(y[:, :8]) * y[:, 8:], False),
    ],
)
def test_any_gate_gives_its_own_results(device, gate, is_fused, launches):
    x, up, down, weights = (
        torch.randn(shape).to(device, torch.half) / 2 for shape in [(3, 24), (4, 16, 24), (4, 24, 8), (3, 2)]
    )
    index = torch.tensor([[0, 3], [3, 1], [2, 0]], device=device)

    def block():
        hidden = gate(product := expert_linear(x, index, up, None, None, False))
        out = expert_linear(hidden, index, down, None, weights, False)
        return product, hidden, out, out + out, out + x[0], x + out, out + x

    with fused(device, [up, down]):
        results = block()
    assert launches[0] == "products" + " gate" * is_fused
    torch.testing.assert_close(results, block(), atol=5e-3, rtol=4e-3)

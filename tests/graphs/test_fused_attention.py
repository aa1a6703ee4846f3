"""What a step's attention launch takes in, and the look-alikes that it must leave alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused

from calls import assert_same, forced, generate, pair, prompts
from fastpatch import patch_report
from fastpatch.ops.attention import rope
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.new_token import NewToken
from support import assert_as_accurate, tiny


@pytest.fixture
def launches(monkeypatch):
    """Each attention launch in short."""
    seen, attend = [], NewToken.attend

    def note(token, q, k, v, mask, bias, sinks, scale, softcap, *, is_settled):
        steps = {"rotate": token.rotation, "write": token.write, "attend": True, "sinks": sinks is not None}
        seen.append(" ".join(name for name, x in (steps | {"softcap": softcap, "early": is_settled}).items() if x))
        return attend(token, q, k, v, mask, bias, sinks, scale, softcap, is_settled=is_settled)

    monkeypatch.setattr(NewToken, "attend", note)
    return seen


SELF, CROSS = "write attend early", "attend early"


@pytest.mark.parametrize(
    ("model_type", "dtype", "overrides", "layer"),
    [
        ("qwen3", torch.bfloat16, {}, [f"rotate {SELF}"]),
        ("gpt2", torch.float32, {}, [SELF]),
        ("bart", torch.float16, {}, [SELF, CROSS]),
        ("t5", torch.float32, {}, [SELF, CROSS]),
        ("gpt_oss", torch.float32, {}, ["write attend sinks early"]),
        ("gemma2", torch.bfloat16, {"attn_logit_softcapping": 2.0}, ["write attend softcap early"]),
    ],
)
def test_a_layer_has_one_launch_for_each_attention(device, model_type, dtype, overrides, layer, launches):
    settings = overrides | (
        {"num_layers": 4, "num_decoder_layers": 4} if model_type == "t5" else {"num_hidden_layers": 4}
    )
    if model_type in ("gpt_oss", "gemma2", "qwen3"):
        settings["layer_types"] = ["full_attention"] * 4
    models = *pair(device, model_type, dtype, **settings), tiny(model_type, device, torch.float32, **settings)
    for model in models if overrides else ():
        model.set_attn_implementation("eager")
    tokens = generate(models[2], new=6)
    ours, stock, exact = (forced(model, tokens, **prompts(model)) for model in models)
    assert patch_report(models[0]).replayed, patch_report(models[0]).replay_reason
    assert [x.removeprefix("rotate " * (model_type == "gpt_oss")) for x in launches[-len(layer) :]] == layer
    if dtype is torch.float32:
        torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    else:
        assert_as_accurate(ours, stock, exact, dtype)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_all_heads_may_share_one_key(device, model_type, implementation, rows):
    ours, stock = models = pair(device, model_type, num_key_value_heads=1)
    for model in models:
        model.set_attn_implementation(implementation)
    tokens = generate(stock, rows=2)[:rows]
    inputs = {name: x[:rows] for name, x in prompts(stock).items()}
    torch.testing.assert_close(*(forced(model, tokens, **inputs) for model in models), atol=1e-4, rtol=1e-4)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason


@torch.no_grad()
def test_a_token_reaches_a_cache_whose_one_head_is_broadcast(device, launches):
    q, k, v = torch.randn(2, 6, 1, 32, device=device).split([4, 1, 1], 1)
    original, position = torch.randn(2, 2, 1, 20, 32, device=device), torch.tensor(7, device=device)

    def run(cache):
        cache_write(*cache, k, v, position)
        return F.scaled_dot_product_attention(q, *cache.expand(-1, -1, 4, -1, -1)), cache

    cache = original.clone()
    with fused(device):
        results = run(cache)
    assert launches == [SELF]
    torch.testing.assert_close(results, run(original), atol=1e-4, rtol=1e-4)


def test_a_step_that_loses_its_cache_write_is_not_replayed(device, monkeypatch):
    attend = NewToken.attend

    def attend_to_a_copy(token, q, k, v, *others, **settings):
        token.write = token.write._replace(keys=k.clone(), values=v.clone())
        return attend(token, q, *token.write[:2], *others, **settings)

    monkeypatch.setattr(NewToken, "attend", attend_to_a_copy)
    ours, stock = pair(device)
    assert_same(ours, stock, replayed=False)
    assert "does not store its token" in patch_report(ours).replay_reason


def repeated(x):
    batch, heads, keys, size = x.shape
    return x[:, :, None].expand(batch, heads, 3, keys, size).reshape(batch, 3 * heads, keys, size)


def with_sinks(scores, sinks):
    scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)


def changed_later(x, change):
    x = x.softmax(-1)
    change.sub_(2)
    return x


# From the products, an additive mask and sinks, to the weights.
ATTENTIONS = {
    "plain": lambda x, mask, sinks: x.softmax(-1),
    "masked": lambda x, mask, sinks: F.softmax(x * 0.2 + mask, -1, dtype=torch.float32).to(x.dtype),
    "biased": lambda x, mask, sinks: (
        x / 4 + (mask + mask[..., 1:2].cos() * sinks[:, None, None] * torch.arange(40, device=x.device) / 40)
    ).softmax(-1),
    "all hidden": lambda x, mask, sinks: (x + torch.full_like(mask, torch.finfo(x.dtype).min)).softmax(-1),
    "capped": lambda x, mask, sinks: ((x * 0.3 / 2).tanh() * 2 + mask).softmax(-1),
    "sinks": lambda x, mask, sinks: with_sinks(x * 0.2 + mask, sinks)[..., :-1],
    "a new mask changes": lambda x, mask, sinks: changed_later(x + (own := mask.clamp(min=-3)), own),
}
LOOK_ALIKES = {
    "no softmax": lambda x, mask, sinks: x * 0.01,
    "softmax over heads": lambda x, mask, sinks: x.softmax(1),
    "softmax twice": lambda x, mask, sinks: x.softmax(-1).softmax(-1),
    "softmax of halves": lambda x, mask, sinks: x.unflatten(-1, (2, 20)).softmax(-1).flatten(-2),
    "negative scale": lambda x, mask, sinks: (x * -0.2).softmax(-1),
    "scaled mask": lambda x, mask, sinks: ((x + mask.clamp(min=-3)) * 0.2).softmax(-1),
    "capped mask": lambda x, mask, sinks: (x + mask).tanh().softmax(-1),
    "weighted mask": lambda x, mask, sinks: torch.add(x, mask.clamp(min=-3), alpha=2).softmax(-1),
    "scaled weights": lambda x, mask, sinks: x.softmax(-1) * 0.5,
    "coarse scores": lambda x, mask, sinks: x.bfloat16().float().softmax(-1),
    "swapped heads": lambda x, mask, sinks: x.unflatten(1, (2, 3)).transpose(1, 2).softmax(-1).flatten(1, 2),
    "first column dropped": lambda x, mask, sinks: with_sinks(x, sinks)[..., 1:],
    "less another maximum": lambda x, mask, sinks: (x - x.max(1, keepdim=True).values).softmax(-1),
    "changed in place": lambda x, mask, sinks: x.softmax(-1).mul_(2),
    "an older mask changes": lambda x, mask, sinks: changed_later(x + mask, mask[..., 1]),
}


@pytest.mark.parametrize(("batch", "queries"), [(2, 1), (1, 3)])
@pytest.mark.parametrize("name", [*ATTENTIONS, *LOOK_ALIKES])
@torch.no_grad()
def test_attention_that_is_spelled_out(device, name, batch, queries, launches):
    q, k, v = (torch.randn(batch, *shape, 16, device=device) for shape in [(6, queries), (2, 40), (2, 40)])
    mask = torch.where(torch.rand(batch, 1, queries, 40, device=device) < 0.7, 0.0, torch.finfo(q.dtype).min)
    mask[..., 1], sinks = 0, torch.randn(6, device=device) + 3

    def step(mask):
        weights = (ATTENTIONS | LOOK_ALIKES)[name](q @ repeated(k).mT, mask, sinks)
        return torch.matmul(weights, repeated(v)), weights

    copy = mask.clone()
    with fused(device):
        results = step(copy)
    torch.testing.assert_close(results, step(mask), atol=1e-4, rtol=1e-4)
    assert len(launches) == (name in ATTENTIONS)


@torch.no_grad()
def test_weights_that_nobody_reads_are_never_made(device):
    q, k, v = (torch.randn(1, *shape, 16, device=device) for shape in [(6, 1), (2, 40), (2, 40)])
    sinks, made = torch.randn(6, device=device), []

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Watcher(), fused(device):
        out = with_sinks(q @ repeated(k).mT, sinks)[..., :-1] @ repeated(v)
    assert not {"_softmax", "cat", "amax"} & set(made)
    torch.testing.assert_close(out, with_sinks(q @ repeated(k).mT, sinks)[..., :-1] @ repeated(v), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
@torch.no_grad()
def test_sdpa_with_an_additive_mask_that_changes(device, hidden, launches):
    q, k, v = (torch.randn(2, 3, length, 16, device=device) for length in (1, 40, 40))
    original = torch.where(torch.rand(2, 1, 1, 40, device=device) < 0.7, 0.5, hidden)

    def step(mask):
        return [F.scaled_dot_product_attention(q, k, v, x) for x in [mask]] + [
            F.scaled_dot_product_attention(q, k, v, mask.copy_(mask.flip(-1)))
        ]

    with fused(device):
        results = step(original.clone())
    torch.testing.assert_close(results, step(original.clone()), atol=1e-4, rtol=1e-4)
    assert launches == 2 * [CROSS]


def read(q, keys, values):
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda q, k, v, cache, put: [put(k, v), read(q, *cache), q, k], [f"rotate {SELF}"]),
        (lambda q, k, v, cache, put: [put(k, v), read(q, *cache), read(q, *cache)], [f"rotate {SELF}", "attend"]),
        (lambda q, k, v, cache, put: [put(k, v), read(q * 2, *cache)], ["rotate", SELF]),
        (lambda q, k, v, cache, put: [put(k, v), read(q, *cache.unbind()[::-1])], ["rotate", "write", "attend"]),
        (lambda q, k, v, cache, put: [put(k, v), read(q, *cache[..., :9, :])], ["rotate", "write", "attend"]),
        (lambda q, k, v, cache, put: [put(v, k), read(q, *cache)], ["rotate", SELF]),
        (lambda q, k, v, cache, put: [put(k, k), read(q, *cache)], ["rotate", SELF]),
        (lambda q, k, v, cache, put: [cache.mul_(2), put(k, v), read(q, *cache)], ["rotate write attend"]),
        (lambda q, k, v, cache, put: [read(q, *cache), put(k, v)], ["rotate", CROSS, "write"]),
        (lambda q, k, v, cache, put: [read(q, *cache.flip(3))], ["rotate", "attend"]),
    ],
)
@torch.no_grad()
def test_any_order_around_the_new_token_gives_its_own_results(device, step, expected, launches):
    q, k, v = torch.randn(2, 1, 8, 32, device=device).split([4, 2, 2], 2)
    tables, original = torch.randn(2, 1, 1, 32, device=device), torch.randn(2, 2, 2, 20, 32, device=device)
    position = torch.tensor(7, device=device)

    def run(cache):
        heads = (x.transpose(1, 2) for x in (*rope.rope(q, k, *tables, q.dtype, False), v))
        return step(*heads, cache, lambda *new: cache_write(*cache, *new, position)), cache

    cache = original.clone()
    with fused(device) as launched:
        results = run(cache)
    apart, attentions = {"rope": "rotate", "cache_write": "write"}, iter(launches)
    assert [apart.get(x) or next(attentions) for x in launched if x in apart or "decode_attention" in x] == expected
    torch.testing.assert_close(results, run(original), atol=1e-4, rtol=1e-4)

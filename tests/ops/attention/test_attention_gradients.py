"""Attention's gradients and dropout, against the formula in fp64."""

import random

import pytest
import torch

from attention_cases import formula, operands
from fastpatch.ops.attention import dropout as attention_dropout
from fastpatch.ops.attention.flash import MAX_BIAS_RADIUS, attention, attention_backward, attention_op, runs_wgmma
from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.ops.dropout.masks import LEVELS, new_seed, philox
from support import (
    HALVES,
    assert_rounded,
    attention_with_log_sum_exp,
    doubled,
    laid_out,
    launched_kernels,
    with_gradients,
)


def both_ways(tensors, incoming, causal=False, key_mask=None, dropout=0.0, seed=1):
    torch.manual_seed(seed)
    scale = tensors[0].shape[3] ** -0.5
    return with_gradients(lambda *x: attention(*x[:3], scale, causal, key_mask, x[3], dropout), tensors, incoming)


def check(q, k, v, bias=None, causal=False, key_mask=None, dropout=0.0, layout="contiguous"):
    incoming = laid_out(torch.randn_like(q.transpose(1, 2).contiguous()), layout)
    ours = both_ways([q, k, v, bias], incoming, causal, key_mask, dropout)
    torch.manual_seed(1)
    levels = round(dropout * LEVELS)
    factors = attention_dropout.factors(new_seed(q.device), levels, *q.shape[:3], k.shape[2])

    def exact(q, k, v, bias, shift):
        return formula(q, k, v, q.shape[3] ** -0.5, causal, key_mask, bias, factors, shift)[0]

    *expected, of_scores = with_gradients(exact, doubled([q, k, v, bias, torch.zeros_like(factors)]), incoming)
    assert all(result.dtype == q.dtype for result in ours)
    for pair in zip(ours[:4], expected[:4], strict=True):
        assert_rounded(*pair, roundings=3)
    if bias is not None:  # its gradient is a sum that cancels, of terms that stock rounds too
        size = max(expected[4].norm(), of_scores.norm())
        assert (ours[4] - expected[4]).norm() <= 2 * torch.finfo(q.dtype).eps * size


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_size", [32, 64, 72, 128])
def test_head_sizes(device, head_size, dtype, causal, dropout):
    bias = torch.randn(4, 187, device=device, dtype=dtype)
    check(*operands(device, dtype, 333, 333, head_size, batch=1, kv_heads=2), bias, causal, dropout=dropout)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "head_size"), [*zip(HALVES * 3, [24, 64, 72, 128, 136, 256], strict=True)])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "groups"), [(1, 1100, 1100, 1), (40, 190, 333, 2), (2, 333, 70, 4)]
)
def test_hoppers_kernel(batch, queries, keys, groups, dtype, head_size, causal, dropout):
    """The first shape has too few keys for a job to take a group of heads, and the second many jobs for each block."""
    if not runs_wgmma(0):
        pytest.skip("needs Hopper")
    with launched_kernels() as names:
        check(*operands("cuda", dtype, queries, keys, head_size, batch, 8, groups), causal=causal, dropout=dropout)
    assert "attention_backward_wgmma" in names


@pytest.mark.parametrize("radius", [1, 16, 93, MAX_BIAS_RADIUS])
@pytest.mark.parametrize("head_size", [64, 128])
def test_the_bias_table(device, head_size, radius):
    bias = torch.randn(2, 2 * radius + 1, device=device, dtype=torch.float16)
    check(*operands(device, torch.float16, 300, 1300, head_size, batch=1, heads=2, kv_heads=2), bias)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_masks_and_layouts(device, seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([7, 63, 64, 65, 128, 129, draw.randint(8, 400)]) for _ in range(2))
    dtype, kv_heads = draw.choice(HALVES), draw.randint(1, 2)
    heads, layouts = kv_heads * draw.randint(1, 3), ["as it is", "offset", "padded rows", "every other"]
    tensors = operands(device, dtype, queries, keys, 8 * draw.randint(1, 16), 4, heads, kv_heads)
    tensors = [laid_out(x, draw.choice(layouts)) for x in tensors]
    position, cut = torch.arange(keys, device=device), draw.randrange(keys)
    padding = torch.stack([position >= cut, position <= cut, position < 0, torch.rand(keys, device=device) < 0.5])
    bias = draw.choice([None, torch.randn(heads, 2 * draw.randint(4, 200) + 1, device=device, dtype=dtype)])
    settings = draw.random() < 0.5, draw.choice([None, padding]), draw.choice([0.0, 0.1, 0.5])
    check(*tensors, bias, *settings, layout=draw.choice([*layouts, "transposed"]))


@pytest.mark.parametrize("seed", range(12))
def test_a_mask_with_a_row_for_each_query(device, seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([9, 63, 64, 65, 129, draw.randint(8, 400)]) for _ in range(2))
    queries = queries if seed else 2200  # more groups of rows than a warp has lanes
    distance = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    noise = torch.rand(queries, keys, device=device) < 0.5
    masks = torch.stack([distance <= 0, distance.abs() < draw.randint(1, 70), noise, noise & (distance > 100)])
    tensors = operands(device, draw.choice(HALVES), queries, keys, draw.choice([64, 96]), 4, 2, 1)
    check(*tensors, key_mask=masks, dropout=draw.choice([0.0, 0.1]))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "has_bias"), [(70, False), (70, True), (2100, False)])
@torch.no_grad()
@pytest.mark.tensor_cores
def test_a_launch_list_repeats_the_backward_pass(queries, has_bias):
    def given():
        q, k, v = operands("cuda", torch.bfloat16, queries, queries, batch=1, kv_heads=1)
        mask, bias = torch.rand(1, queries, queries, device="cuda") < 0.7, torch.randn(4, 41, device="cuda")
        tensors = q, k, v, mask, bias if has_bias else None, new_seed(q.device)
        out, log_sum_exp = attention_op(*tensors, 0.1, True, 3000, False)
        return *tensors, out, log_sum_exp, torch.randn_like(out)

    def backward(tensors):
        return attention_backward(*tensors, None, None, 0.1, True, 3000, has_bias)

    first, second = given(), given()
    with LaunchList(*(x for x in first if x is not None)) as launches:
        launches.finish(*backward(first))
    repeated = launches.run(*(x for x in second if x is not None))
    assert all(torch.equal(*pair) for pair in zip(repeated, backward(second), strict=True))


def test_the_gradient_of_the_log_sum_exp(device):
    tensors, incoming = operands(device, torch.float16, 70, 90), torch.randn(2, 4, 70, device=device)
    ours, exact = (
        with_gradients(lambda q, k, f=function, v=given[2]: f(q, k, v, 0.125, True)[1], given[:2], incoming)
        for function, given in [(attention_with_log_sum_exp, tensors), (formula, doubled(tensors))]
    )
    for pair in zip(ours[1:], exact[1:], strict=True):
        assert_rounded(*pair)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_seed_gives_the_same_bits_again(device, has_bias):
    bias = torch.randn(4, 41, device=device, dtype=torch.bfloat16) if has_bias else None
    tensors = [*operands(device, torch.bfloat16, 300, 300), bias]
    incoming = torch.randn(2, 300, 4, 64, device=device)
    first, again, other = (both_ways(tensors, incoming, dropout=0.1, seed=seed) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again)) and not any(map(torch.equal, first, other))


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_weights_drop_independently_and_at_the_rate(device, rate):
    q = torch.zeros(4, 4, 512, 128, device=device, dtype=torch.float16)
    identity = torch.eye(128).to(q).expand(4, 4, -1, -1)
    weights = attention(q, identity, identity, 1.0, False, dropout=rate).float() * 128
    assert weights.mean().item() == pytest.approx(float(rate < 1), abs=5e-3)
    dropped = (weights == 0).float() - rate
    assert abs(dropped.mean()) < 2e-3
    for axis, shift in [(0, 1), (2, 1), *((axis, shift) for axis in (1, 3) for shift in (1, 2, 8, 16))]:
        assert abs((dropped * dropped.roll(shift, axis)).mean()) < 1.5e-3


def test_philox_gives_its_authors_known_answer():
    counter, key = (
        torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]),
        torch.tensor([0xA4093822, 0x299F31D0]),
    )
    assert philox(list(counter), list(key)) == [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A]


def test_a_rate_that_is_none(device):
    with pytest.raises(ValueError, match=r"dropout: expected a rate from 0 to 1, got 1\.5"):
        attention(*operands(device, torch.float16, 4, 4), 1.0, False, dropout=1.5)


@pytest.mark.gpu
@pytest.mark.tensor_cores
def test_memory_is_linear_in_length():
    tensors = [*operands("cuda", torch.bfloat16, 2**15, 2**15, batch=1), torch.randn(4, 187, device="cuda")]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with launched_kernels() as names:
        both_ways(tensors, tensors[0].transpose(1, 2), dropout=0.1)
    assert {"attention_mma", "attention_backward_queries", "attention_backward_keys"} <= set(names)
    assert torch.cuda.max_memory_allocated() - before < 6 * tensors[0].nbytes


@pytest.mark.gpu
@pytest.mark.tensor_cores
def test_larger_heads_take_the_reference_with_the_same_mask(monkeypatch):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", "1")
    with pytest.warns(RuntimeWarning, match="attention_backward has none for head size 256"):
        check(*operands("cuda", torch.float16, 100, 130, 256), dropout=0.3)


@pytest.mark.filterwarnings("ignore:fastpatch.*its gradient")
def test_a_second_derivative(device):
    def second(function, q, k, v):
        def slope(q):
            return torch.autograd.grad(function(q, k, v).square().sum(), q, create_graph=True)[0]

        return with_gradients(slope, [q], k)[1]

    tensors = operands(device, torch.float16, 40, 40)
    exact = second(lambda *x: formula(*x, 0.125, True)[0], *doubled(tensors))
    assert_rounded(second(lambda *x: attention_with_log_sum_exp(*x, 0.125, True)[0], *tensors), exact, roundings=4)

"""Attention against the formula in fp64, on both kernel paths and on the reference."""

import random

import pytest
import torch

from attention_cases import formula, operands
from fastpatch.ops.attention import reference as attention_reference
from fastpatch.ops.attention.flash import MAX_BIAS_RADIUS, attention
from support import (
    HALVES,
    LAYOUTS,
    assert_as_accurate,
    assert_rounded,
    attention_with_log_sum_exp,
    laid_out,
    launched_kernels,
)


@pytest.fixture(params=["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in ("best", "portable"))])
def device(request, monkeypatch):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


def check(q, k, v, causal=False, key_mask=None, bias=None, scale=None):
    arguments = q, k, v, scale or q.shape[3] ** -0.5, causal, key_mask, bias
    out, log_sum_exp = attention_with_log_sum_exp(*arguments)
    exact, exact_log_sum_exp = formula(*arguments)
    assert out.dtype == q.dtype and out.is_contiguous()
    assert_rounded(out, exact)
    torch.testing.assert_close(log_sum_exp.double(), exact_log_sum_exp, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_size", [32, 40, 64, 80, 96, 128, 160, 192, 256])
def test_head_sizes(device, head_size, dtype, causal):
    check(*operands(device, dtype, 421, 421, head_size, kv_heads=2), causal)


@pytest.mark.parametrize("radius", [0, 1, 93, MAX_BIAS_RADIUS])
@pytest.mark.parametrize("head_size", [64, 128, 160, 256])
def test_bias(device, head_size, radius):
    bias = 3 * torch.randn(2, 2 * radius + 1, device=device, dtype=torch.bfloat16)
    check(*operands(device, torch.bfloat16, 600, 1300, head_size, batch=1, heads=2, kv_heads=2), bias=bias)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_masks_and_layouts(device, seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([1, 2, 63, 64, 65, 128, 129, 192, 193, draw.randint(1, 700)]) for _ in range(2))
    dtype, kv_heads = draw.choice(HALVES), draw.randint(1, 3)
    heads = kv_heads * draw.randint(1, 3)
    tensors = operands(device, dtype, queries, keys, 8 * draw.randint(1, 32), 3, heads, kv_heads)
    tensors = [laid_out(x, draw.choice(["as it is", "offset", "padded rows", "every other"])) for x in tensors]
    position, cut = torch.arange(keys, device=device), draw.randrange(keys)
    padding = torch.stack([position >= cut, position <= cut, torch.rand(keys, device=device) < 0.5])
    bias = torch.randn(heads, 2 * draw.randint(0, 200) + 1, device=device, dtype=dtype)
    check(*tensors, draw.random() < 0.5, draw.choice([None, padding]), draw.choice([None, bias]))


@pytest.mark.parametrize("seed", range(24))
def test_a_mask_with_a_row_for_each_query(device, seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([2, 64, 65, 128, 193, 384, draw.randint(1, 700)]) for _ in range(2))
    tensors = operands(device, draw.choice(HALVES), queries, keys, draw.choice([32, 64, 64, 128, 256]), 5, 2, 1)
    row, column = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    window, packed_texts = (row - column).abs() <= draw.randint(0, 100), row // 150 == column // 150
    padded = (column <= row) & (column >= draw.randrange(keys))
    scattered = torch.rand(2, queries, keys, device=device) < torch.tensor([[[0.5]], [[0.002]]], device=device)
    mask = torch.stack([window, packed_texts, padded, *scattered])
    check(*tensors, seed % 4 == 0, laid_out(mask, draw.choice(LAYOUTS)))


def test_a_row_without_keys_gives_zeros(device):
    key_mask = torch.tensor([[False], [True]], device=device).expand(2, 300)
    q, k, v = operands(device, torch.float16, 200, 300)
    check(q, k, v, key_mask=key_mask)
    assert not attention(q, k, v, 1.0, False, key_mask)[0].any()


def test_unscaled_scores_as_large_as_t5s(device):
    q, k, v = operands(device, torch.float16, 300, 300)
    check(4 * q, 4 * k, v, scale=1.0)


def test_keys_that_beams_share_by_broadcasting(device):
    q, k, v = operands(device, torch.bfloat16, 1, 150)
    check(q, k[:1].expand_as(k), v[:1].expand_as(v))


def test_the_reference_takes_long_inputs_in_runs(monkeypatch):
    monkeypatch.setattr(attention_reference, "_MOST_SCORES", 1)
    check(*operands("cpu", torch.float16, 70, 90), True, torch.rand(2, 90) < 0.8, torch.randn(4, 21).half())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.tensor_cores
def test_fp32_is_as_accurate_as_the_formula_in_fp32(seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([32, 64, 65, 128, 193, draw.randint(20, 1500)]) for _ in range(2))
    tensors = operands("cuda", torch.float32, queries, keys, draw.choice([8, 32, 32, 40, 64, 96, 128]), 3, 4, 2)
    q, k, v = (laid_out(x, draw.choice(["as it is", "offset", "padded rows"])) for x in tensors)
    padding = torch.arange(keys, device="cuda") >= torch.tensor([[0], [draw.randrange(keys)], [keys]], device="cuda")
    mask = draw.choice([None, padding, torch.rand(3, queries, keys, device="cuda") < 0.5])
    bias = draw.choice([None, torch.randn(4, 2 * draw.randint(0, 200) + 1, device="cuda")])
    scale, causal = q.shape[3] ** -0.5, draw.random() < 0.5
    with launched_kernels() as kernels:
        out = attention(q, k, v, scale, causal, mask, bias)
    assert kernels[-1] == "attention_mma"
    stock = attention_reference.reference(q, k, v, mask, bias, None, scale, causal, 0, True)[0]
    assert_as_accurate(out, stock, formula(q, k, v, scale, causal, mask, bias)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("portable", ["0", "1"])
@pytest.mark.tensor_cores
def test_the_path_that_runs(monkeypatch, portable):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", portable)
    with launched_kernels() as kernels:
        attention(*operands("cuda", torch.bfloat16, 64, 64), 1.0, False)
    hopper = torch.cuda.get_device_capability()[0] == 9
    assert kernels == ["attention_wgmma" if hopper and portable == "0" else "attention_mma"]


@pytest.mark.gpu
@pytest.mark.parametrize("portable", ["0", "1"])
def test_more_heads_and_rows_than_a_grid_axis_holds(monkeypatch, portable):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", portable)
    check(*operands("cuda", torch.bfloat16, 2, 3, 32, batch=70000, heads=1, kv_heads=1))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128, 160, 256])
@pytest.mark.parametrize("heads", [24, 400])
def test_blocks_that_take_many_tiles_some_without_keys(heads, head_size, causal):
    key_mask = torch.arange(700, device="cuda") >= torch.tensor([[0], [700], [650], [300]], device="cuda")
    tensors = operands("cuda", torch.bfloat16, 650, 700, head_size, 4, heads, heads // 2)
    check(*tensors, causal, key_mask, torch.randn(heads, 61, device="cuda", dtype=torch.bfloat16))


@pytest.mark.gpu
def test_a_replayed_graph_hands_out_its_tiles_again():
    q, k, v = operands("cuda", torch.bfloat16, 650, 700, 128, 4, 100, 100)
    graph, expected = torch.cuda.CUDAGraph(), formula(q, k, v, 0.1, True, None, None)[0]
    attention(q, k, v, 0.1, True)
    with torch.cuda.graph(graph):
        out = attention(q, k, v, 0.1, True)
    for _ in range(2):
        out.zero_()
        graph.replay()
        assert_rounded(out, expected)


@pytest.mark.parametrize("queries", [1, 191, 192, 193, 383, 385])
@pytest.mark.parametrize("earlier_keys", [0, 70])
def test_causal_lengths_around_a_tile(device, queries, earlier_keys):
    tensors = operands(device, torch.bfloat16, queries, queries + earlier_keys, 64, 2, 4, 2)
    check(*tensors, True, None, torch.randn(4, 61, device=device, dtype=torch.bfloat16))

"""RoPE, alone and after the query and key norms, against the formula in fp64."""

import random

import pytest
import torch

from fastpatch.ops.attention.rope import ALL_HEADS, EACH_HEAD, NO_NORM, fits_kernel, rope, rope_op
from fastpatch.ops.norm.norm_kernel import TO_INPUT, UNROUNDED
from fastpatch.ops.norm.variants import Recipe
from support import FLOATS, LAYOUTS, assert_rounded, doubled, laid_out, with_gradients


def formula(x, weight, cos, sin, interleaved, span, recipe):
    if span:
        rows = x.flatten(2) if span == ALL_HEADS else x
        rows = rows / (rows.square().mean(-1, keepdim=True) + recipe.eps).sqrt()
        x = (rows if weight is None else rows * (weight + recipe.offset)).view(x.shape)
    rotated = cos.shape[-1]
    feature = torch.arange(rotated, device=x.device)
    partner = feature ^ 1 if interleaved else (feature + rotated // 2) % rotated
    turned = x[..., :rotated] * cos[:, :, None] + x[..., partner] * sin[:, :, None] * (feature - partner).sign()
    return torch.cat([turned, x[..., rotated:]], -1)


def check(device, dtype, shape, rotated, interleaved, span, layout="contiguous", rows=None, table=None, recipe=None):
    batch, length, heads, kv_heads, head_size = shape
    recipe = recipe or Recipe(1e-6, 0.0, TO_INPUT)
    q, k = (torch.randn(batch, length, n, head_size, device=device, dtype=dtype) + 0.5 for n in (heads, kv_heads))
    cos, sin = torch.rand(2, rows or batch, length, rotated, device=device, dtype=table or dtype) * 2 - 1
    widths = [head_size * (n if span == ALL_HEADS else 1) for n in (heads, kv_heads)]
    weights = [torch.randn(width, device=device, dtype=dtype) if span else None for width in widths]
    tensors = [x if x is None else laid_out(x, layout) for x in (q, k, *weights)]
    incoming = laid_out(torch.randn(batch, length, heads + kv_heads, head_size, device=device, dtype=dtype), layout)

    def ours(q, k, *weights):
        norm = span, recipe.eps, recipe.offset, recipe.rounding != UNROUNDED
        return torch.cat(rope_op(q, k, cos, sin, *weights, dtype, interleaved, False, *norm), 2)

    def exact(q, k, *weights):
        pairs = zip((q, k), weights, strict=True)
        return torch.cat([formula(*pair, cos.double(), sin.double(), interleaved, span, recipe) for pair in pairs], 2)

    results = with_gradients(ours, tensors, incoming)
    for result, expected in zip(results, with_gradients(exact, doubled(tensors), incoming), strict=True):
        assert result.dtype == dtype
        assert_rounded(result, expected, roundings=3)


@pytest.mark.parametrize("span", [NO_NORM, EACH_HEAD, ALL_HEADS])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_size", "rotated"), [(64, 64), (128, 32), (96, 96), (256, 256)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_row_has_its_own_positions(device, dtype, head_size, rotated, interleaved, span):
    check(device, dtype, (2, 19, 6, 2, head_size), rotated, interleaved, span)


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_layouts(device, seed):
    draw = random.Random(seed)
    span, dtype, head_size, rotated, heads = draw.randrange(3), draw.choice(FLOATS), 1, 1, (1, 1)
    while not fits_kernel(head_size, rotated, span, sum(heads), dtype.itemsize):
        heads = draw.randint(1, 33), draw.randint(1, 4)
        head_size = draw.choice([2, 8, 16]) * draw.randint(4, 32)
        rotated = draw.choice([head_size, draw.randint(1, head_size)])
    shape = draw.randint(1, 3), draw.choice([1, 7, 300]), *heads, head_size
    options = draw.choice(LAYOUTS), draw.choice([1, None]), draw.choice([torch.float32, None])
    recipe = Recipe(1e-5, draw.choice([0.0, 1.0]), draw.choice([TO_INPUT, UNROUNDED]))
    check(device, dtype, shape, rotated, draw.random() < 0.5, span, *options, recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("table", [None, torch.float32])
def test_many_tokens_with_a_norm_of_all_heads(table):
    check("cuda", torch.bfloat16, (2, 1001, 32, 8, 128), 128, False, ALL_HEADS, table=table)


def test_slices_of_a_merged_projection_with_fp32_tables_and_output(device):
    q, k, _ = torch.randn(2, 9, 8, 64, device=device, dtype=torch.bfloat16).split([4, 2, 2], 2)
    cos, sin = torch.randn(2, 1, 9, 64, device=device)
    for x, out in zip((q, k), rope(q, k, cos, sin, torch.float32, False), strict=True):
        assert out.dtype == torch.float32
        assert_rounded(out, formula(*doubled([x, None, cos, sin]), False, NO_NORM, None))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    q, k = (torch.randn(1, 2**19 + 8, n, 128, device="cuda", dtype=torch.bfloat16) for n in (32, 1))
    cos, sin = torch.randn(2, 1, q.shape[1], 128, device="cuda", dtype=torch.bfloat16)
    out = rope(q, k, cos, sin, q.dtype, False)[0]
    tail = doubled([q[:, -16:], None, cos[:, -16:], sin[:, -16:]])
    assert_rounded(out[:, -16:], formula(*tail, False, NO_NORM, None))

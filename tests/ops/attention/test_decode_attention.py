"""A decode step's attention against fp64."""

import math

import pytest
import torch

from fastpatch.ops.attention.decode import decode_attention
from support import HALVES, LAYOUTS, assert_rounded, laid_out


def operands(device, dtype, batch, heads, kv_heads, keys, size):
    shapes = (batch, heads, 1, size), *[(batch, kv_heads, keys, size)] * 2, (1, heads, 1, keys)
    q, k, v, bias = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    mask = torch.rand(batch, keys, device=device) < 0.8
    mask[:, keys // 2] = True
    mask[0, : keys // 2] = mask[-1, keys // 2 + 1 :] = batch == 1
    return q, k, v, mask, bias


def exact(q, k, v, mask, bias, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * scale + (0 if bias is None else bias.double())
    return (scores.masked_fill(~mask[:, None, None], -math.inf).softmax(-1).nan_to_num() @ v).transpose(1, 2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 8),
        (2, 12, 12, 256, 64),
        (3, 8, 2, 601, 128),
        (2, 22, 2, 77, 80),
        (2, 4, 1, 300, 256),
        (1, 2, 1, 9000, 40),
        (70, 4, 2, 333, 64),
    ],
    ids=str,
)
def test_values(device, dtype, biased, shape):
    *tensors, bias = operands(device, dtype, *shape)
    arguments = *tensors, bias if biased else None, shape[-1] ** -0.5
    out = decode_attention(*arguments)
    assert out.is_contiguous() and out.dtype is dtype
    assert_rounded(out, exact(*arguments))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_a_bias_for_each_row(device, layout):
    *tensors, bias = operands(device, torch.float16, 3, 4, 2, 301, 32)
    tensors.append(bias * torch.randn(3, 1, 1, 1, device=device).half())
    assert_rounded(decode_attention(*(laid_out(x, layout) for x in tensors), 0.2), exact(*tensors, 0.2))


def test_large_scores(device):
    q, *others = operands(device, torch.float16, 2, 4, 2, 700, 64)
    assert_rounded(decode_attention(30 * q, *others, 1.0), exact(30 * q, *others, 1.0))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [100, 700])
def test_hidden_keys_are_not_read_and_a_visible_nan_spreads(keys):
    q, k, v, mask, bias = operands("cuda", torch.bfloat16, 3, 4, 2, keys, 64)
    mask[1] = False
    expected = exact(q, k, v, mask, bias, 0.1)
    k, v = (x.masked_fill(~mask[:, None, :, None], math.nan) for x in (k, v))
    k[2, :, keys // 2] = math.nan
    out = decode_attention(q, k, v, mask, bias, 0.1)
    assert_rounded(out[0], expected[0])
    assert not out[1].any() and out[2].isnan().all()

"""A decode step's attention against fp64."""

import math

import pytest
import torch

from fastpatch.ops.attention import rope
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.new_token import NewToken, Rotation, Write
from support import FLOATS, LAYOUTS, assert_rounded, doubled, laid_out, launched_kernels


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "portable"))])
def device(request, monkeypatch):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


def operands(device, dtype, batch, heads, kv_heads, keys, size):
    shapes = (batch, heads, 1, size), *[(batch, kv_heads, keys, size)] * 2, (1, heads, 1, keys), (heads,)
    q, k, v, bias, sinks = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    mask = torch.rand(batch, keys, device=device) < 0.8
    mask[:, keys // 2] = True
    mask[0, : keys // 2] = mask[-1, keys // 2 + 1 :] = batch == 1
    return q, k, v, mask, bias, sinks + math.log(keys)


def exact(q, k, v, mask, bias, sinks, scale, softcap):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + (0 if bias is None else bias.double())
    scores = scores if mask is None else scores.masked_fill(~mask[:, None, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return (scores.softmax(-1).nan_to_num()[..., : k.shape[2]] @ v).transpose(1, 2)


def assert_accurate(out, expected):
    """In fp32 the sums' own roundings show, as they do in stock's."""
    assert_rounded(out, expected, roundings=8 if out.dtype is torch.float32 else 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("extras", ["none", "mask", "all"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 8),
        (2, 12, 12, 256, 64),
        (3, 8, 2, 601, 128),
        (2, 22, 2, 77, 80),
        (2, 4, 1, 300, 256),
        (1, 2, 1, 9000, 40),
        (70, 4, 2, 133, 64),
    ],
    ids=str,
)
def test_values(device, dtype, extras, shape):
    tensors, count = operands(device, dtype, *shape), {"none": 3, "mask": 4, "all": 6}[extras]
    arguments = *tensors[:count], *[None] * (6 - count), shape[-1] ** -0.5, 1.5 if extras == "all" else 0.0
    out = decode_attention(*arguments)
    assert out.is_contiguous() and out.dtype is dtype
    # In fp32 the sum over the keys rounds too, and the CPU's BLAS may add every term in turn.
    in_fp32 = 8 + shape[3] ** 0.5 / (16 if out.is_cuda else 4)
    assert_rounded(out, exact(*arguments), roundings=in_fp32 if dtype is torch.float32 else 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_a_bias_for_each_row(device, layout):
    *tensors, bias, sinks = operands(device, torch.float16, 3, 4, 2, 301, 32)
    tensors += [bias * torch.randn(3, 1, 1, 1, device=device).half(), sinks]
    assert_rounded(decode_attention(*(laid_out(x, layout) for x in tensors), 0.2, 0.0), exact(*tensors, 0.2, 0.0))


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_large_scores(device, softcap):
    q, *others = operands(device, torch.float16, 2, 4, 2, 700, 64)
    assert_rounded(decode_attention(30 * q, *others, 1.0, softcap), exact(30 * q, *others, 1.0, softcap))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("keys", [40, 700, 9000])
@pytest.mark.tensor_cores
def test_hidden_keys_are_not_used_and_a_visible_nan_spreads(dtype, keys):
    q, k, v, mask, bias, _ = operands("cuda", dtype, 3, 4, 2, keys, 64)
    mask[1] = False
    expected = exact(q, k, v, mask, bias, None, 0.1, 0.0)
    k, v = (x.masked_fill(~mask[:, None, :, None], math.nan) for x in (k, v))
    k[2, :, keys // 2] = math.nan
    out = decode_attention(q, k, v, mask, bias, None, 0.1, 0.0)
    assert_accurate(out[0], expected[0])
    assert not out[1].any() and out[2].isnan().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "rotated", "interleaved", "norm"),
    [
        ((1, 16, 8, 512, 128), 128, False, "weighted"),
        ((2, 8, 1, 300, 256), 64, False, "offset"),
        ((3, 22, 2, 77, 80), 32, True, "bare"),
        ((2, 4, 2, 5000, 64), 64, True, None),
        ((70, 4, 2, 90, 48), 48, False, None),
        ((2, 3, 3, 200, 40), 0, False, None),
    ],
    ids=str,
)
@pytest.mark.tensor_cores
def test_the_new_token_is_rotated_cached_and_attended_to(device, dtype, shape, rotated, interleaved, norm):
    batch, heads, kv_heads, keys, size = shape
    _, *cache, mask, _, sinks = operands(device, dtype, *shape)
    projected = torch.randn(batch, 1, heads + 2 * kv_heads, size, device=device).to(dtype)
    q, k, v = projected.split([heads, kv_heads, kv_heads], 2)
    token, expected = NewToken(), doubled([q, k])
    if rotated:
        angles = torch.randn(batch if interleaved else 1, 1, rotated, device=device)
        weights = torch.randn(2, size, device=device).to(dtype) if norm in ("weighted", "offset") else (None, None)
        inputs = q, k, angles.cos().to(dtype), angles.sin().to(dtype), *weights
        settings = interleaved, False, rope.EACH_HEAD if norm else rope.NO_NORM, 1e-6, float(norm == "offset")
        on_cpu = [None if x is None else x.cpu() for x in doubled(inputs)]
        expected = [x.to(device) for x in rope.rope_op.reference(*on_cpu, torch.float64, *settings, False)[:2]]
        q, k = (x.new_full(x.shape, math.nan) for x in (q, k))
        token.rotation = Rotation(inputs, (dtype, *settings, norm == "weighted"), (q, k))
        assert Rotation.fits_kernel(*token.rotation[:2])
    slot, before = keys // 2, [x.clone() for x in cache]
    for x in cache:
        x[:, :, slot] = math.nan
    token.write = Write(*cache, k.transpose(1, 2), v.transpose(1, 2), torch.tensor(slot, device=device))
    assert token.write.fits_kernel()

    arguments = q.transpose(1, 2), *cache, mask, None, sinks, size**-0.5, 0.0
    out = token.attend(*arguments, is_settled=True)
    assert_rounded(q, expected[0])
    assert_rounded(k, expected[1])
    before[0][:, :, slot], before[1][:, :, slot] = k[:, 0], v[:, 0]
    assert all(map(torch.equal, cache, before))
    assert_accurate(out, exact(*arguments))


@pytest.mark.gpu
def test_a_short_row_takes_one_launch_on_hopper():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    tensors = operands("cuda", torch.float16, 1, 12, 12, 1500, 64)
    with launched_kernels() as names:
        decode_attention(*tensors, 0.1, 0.0)
    assert names == ["decode_attention"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("prompts", [1, 3])
def test_beams_share_their_keys(device, dtype, prompts):
    q, k, v, mask, bias, _ = operands(device, dtype, 5 * prompts, 6, 3, 333, 64)
    k, v = k[:prompts], v[:prompts]
    expected = exact(q, k.repeat_interleave(5, 0), v.repeat_interleave(5, 0), mask, bias, None, 0.125, 0.0)
    assert_accurate(decode_attention(q, k, v, mask, bias, None, 0.125, 0.0), expected)

"""Keys in pages: their copies, and a step's attention on them against fp64."""

import contextlib
import math

import pytest
import torch

from fastpatch.ops.attention import pages, rope
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.decode import decode_attention
from fastpatch.ops.attention.new_token import NewToken, Rotation, Write
from fastpatch.ops.attention.pages import PAGE_TOKENS, PageLayout
from support import FLOATS, assert_rounded, doubled, launched_kernels

LAYER = 1
SHAPES = [
    # lengths, capacity, heads, heads of keys, head size
    ([1], 64, 1, 1, 8),
    ([64, 65, 0, 1, 63, 128], 200, 8, 2, 64),
    ([700, 17], 2048, 22, 2, 80),
    ([300, 2, 129], 300, 4, 1, 256),
    ([8000, 5], 8192, 4, 2, 128),
    ([(37 * row) % 150 for row in range(70)], 150, 4, 2, 64),
    ([9000, *[3] * 69], 16384, 2, 2, 16),
]


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "portable"))])
def device(request, monkeypatch):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


class Cache:
    """Its pages lie in a shuffled order, and hold NaN wherever nothing has been written."""

    def __init__(self, device, dtype, lengths, capacity, heads, size):
        self.layout = PageLayout(((1, 8), (heads, size), (1, 8)), dtype)
        counts = [math.ceil(length / PAGE_TOKENS) for length in lengths]
        self.memory = torch.full(
            (sum(counts), self.layout.nbytes // dtype.itemsize), math.nan, dtype=dtype, device=device
        )
        addresses = iter(self.memory[page].data_ptr() for page in torch.randperm(sum(counts)))
        rows = [[next(addresses) if page < count else 0 for page in range(max(counts))] for count in counts]
        self.table = torch.tensor([[length, *row] for length, row in zip(lengths, rows, strict=True)], device=device)
        self.is_filled = torch.arange(capacity, device=device) >= capacity - self.table[:, :1]
        self.dense = torch.randn(2, len(lengths), heads, capacity, size, device=device).to(dtype)
        self.stand_ins = pages.stand_ins(self.layout, self.table, capacity)[LAYER]
        self.copy(*self.dense, is_to_pages=True)

    def copy(self, keys, values, is_to_pages):
        pages.copy_pages(self.table, keys, values, self.layout.starts(LAYER), is_to_pages=is_to_pages)

    def assert_holds(self, expected):
        found = torch.zeros_like(expected)
        self.copy(*found, is_to_pages=False)
        assert torch.equal(found, expected * self.is_filled[:, None, :, None])
        assert self.memory.isfinite().sum() == 2 * self.is_filled.sum() * expected.shape[2] * expected.shape[4]


def assert_attends(out, q, dense, shown, bias=None, sinks=None):
    exact = decode_attention.reference(*doubled([q, *dense]), shown, *doubled([bias, sinks]), 0.2, 0.0)
    assert_rounded(out, exact, roundings=8 + dense.shape[3] ** 0.5 / 4 if q.dtype is torch.float32 else 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("shape", range(len(SHAPES)))
def test_attention_reads_each_rows_own_tokens(device, dtype, extras, shape):
    lengths, capacity, heads, kv_heads, size = SHAPES[shape]
    cache, batch = Cache(device, dtype, lengths, capacity, kv_heads, size), len(lengths)
    cache.assert_holds(cache.dense)
    shapes = (batch, heads, 1, size), (batch, heads, 1, capacity), (heads,)
    q, *scores = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    mask, scores = (torch.rand(batch, capacity, device=device) < 0.7, scores) if extras else (None, [None, None])
    out = decode_attention(q, *cache.stand_ins, mask, *scores, 0.2, 0.0)
    assert_attends(out, q, cache.dense, cache.is_filled & mask if extras else cache.is_filled, *scores)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("shape", range(1, len(SHAPES)))
@pytest.mark.tensor_cores
def test_a_new_token_is_rotated_stored_and_attended_to(device, dtype, is_settled, shape):
    lengths, capacity, heads, kv_heads, size = SHAPES[shape]
    cache, batch = Cache(device, dtype, lengths, capacity, kv_heads, size), len(lengths)
    q, k, v = (torch.randn(batch, 1, count, size, device=device).to(dtype) for count in (heads, kv_heads, kv_heads))
    angles = torch.rand(batch, 1, size, device=device)
    operands = q, k, angles.cos().to(dtype), angles.sin().to(dtype), None, None
    settings = dtype, False, False, rope.NO_NORM, 0.0, 0.0, False
    rotation = Rotation(operands, settings, (torch.empty_like(q), torch.empty_like(k)))
    q, k = (x.transpose(1, 2) for x in rotation.outputs)
    write = Write(*cache.stand_ins, k, v.transpose(1, 2), torch.tensor(capacity - 1, device=device))
    assert write.fits_kernel() and Rotation.fits_kernel(operands, settings)
    with launched_kernels() if device == "cuda" else contextlib.nullcontext([]) as names:
        out = NewToken(rotation, write).attend(q, *cache.stand_ins, None, None, None, 0.2, 0.0, is_settled=is_settled)
    assert all("decode_attention" in name or "merge_splits" in name for name in names)
    cache.dense[..., -1:, :] = torch.stack([k, write.new_values])
    cache.assert_holds(cache.dense)
    assert_attends(out, q, cache.dense, cache.is_filled)


def test_a_write_alone_fills_each_rows_last_slot(device):
    cache = Cache(device, torch.bfloat16, [64, 0, 65, 1], 100, 3, 16)
    cache.dense[..., -1, :] = torch.randn(2, 4, 3, 16)
    cache_write(*cache.stand_ins, *cache.dense[..., -1:, :], torch.tensor(99, device=device))
    cache.assert_holds(cache.dense)


def test_only_whole_views_of_a_stand_in_lead_to_pages(device):
    keys, _ = Cache(device, torch.float32, [5, 9], 64, 2, 16).stand_ins
    repeated = keys[:, :, None].expand(-1, -1, 3, -1, -1).reshape(2, 6, 64, 16)
    assert pages.whole_stand_in(repeated).shape == keys.shape and keys.isnan().all()
    assert not any(map(pages.pages_behind, (keys[:, :, 1:], keys[..., 8:], keys[..., :8], keys.clone())))

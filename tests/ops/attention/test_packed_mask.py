"""A mask that is packed beforehand has the documented bits, and gives attention's very result."""

import pytest
import torch

from fastpatch.ops.attention.flash import attention, attention_op
from fastpatch.ops.attention.packed_mask import pack_mask, packed_attention
from fastpatch.ops.dropout.masks import new_seed
from support import with_gradients

SHAPES = pytest.mark.parametrize(("queries", "keys"), [(40, 40), (64, 128), (130, 301), (200, 77)])


def banded_mask(device, queries, keys):
    places = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] * keys // queries
    return (places.abs() < 30) & (torch.rand(2, queries, keys, device=device) < 0.7) | (places == 0)


@SHAPES
def test_its_bits(device, queries, keys):
    mask = banded_mask(device, queries, keys)
    packed, groups = pack_mask(mask), mask.split(64, 1)
    words = packed[:, (len(groups) + 1) // 2 * 4 :].reshape(2, queries, -1)
    key = torch.arange(keys, device=device)
    bits = words[..., key // 128 * 4 + key % 8 // 2] >> (key % 128 // 8 * 2 + key % 2) & 1
    assert torch.equal(bits.bool(), mask)
    for number, group in enumerate(groups):
        seen = group[1].any(0).nonzero()
        expected = [int(seen.min()) // 8 * 8, min(int(seen.max()) // 8 * 8 + 8, keys)]
        assert packed[1, 2 * number : 2 * number + 2].tolist() == expected


@SHAPES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_on_it(device, queries, keys, dtype):
    q, k, v = (torch.randn(2, 4, length, 64, device=device, dtype=dtype) for length in (queries, keys, keys))
    mask = banded_mask(device, queries, keys)
    assert torch.equal(
        packed_attention(q, k, v, mask, pack_mask(mask), None, 0.1, 0)[0], attention(q, k, v, 0.1, False, mask)
    )


@SHAPES
def test_gradients_and_dropout_on_it(device, queries, keys):
    tensors = [torch.randn(2, 2, length, 64, device=device).bfloat16() for length in (queries, keys, keys)]
    mask, seed = banded_mask(device, queries, keys), new_seed(torch.device(device))
    incoming = torch.randn(2, queries, 2, 64, device=device)
    ours = with_gradients(lambda *x: packed_attention(*x, mask, pack_mask(mask), seed, 0.1, 3000)[0], tensors, incoming)
    expected = with_gradients(
        lambda *x: attention_op(*x, mask, None, seed, 0.1, False, 3000, False)[0], tensors, incoming
    )
    assert all(map(torch.equal, ours, expected))

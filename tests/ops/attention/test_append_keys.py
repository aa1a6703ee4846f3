"""Appending to a cache's keys and values gives what torch.cat does, in contiguous tensors."""

import pytest
import torch

from fastpatch.ops.attention.append_keys import append_keys
from support import launched_kernels


def heads(device, tokens, size, dtype, batch=3):
    """As a merged projection leaves them: some columns of its result, transposed."""
    return torch.randn(batch, tokens, 7, size, device=device, dtype=dtype)[:, :, 2:5].transpose(1, 2)


def assert_appended(new, held):
    for ours, added, old in zip(append_keys(*new, *held), new, held, strict=True):
        expected = added if old is None else torch.cat([old, added], 2)
        assert ours.is_contiguous() and ours.dtype is expected.dtype and torch.equal(ours, expected)
        assert ours.data_ptr() != added.data_ptr()


@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.float32] * 2, [torch.float32, torch.float16]])
@pytest.mark.parametrize("sizes", [(64, 64), (40, 8), (192, 128), (6, 6)])
@pytest.mark.parametrize(("held", "added"), [(0, 1), (0, 77), (130, 1), (33, 301)])
def test_it_equals_cat(device, dtypes, sizes, held, added):
    new, old = ([heads(device, n, *x) if n else None for x in zip(sizes, dtypes, strict=True)] for n in (added, held))
    assert_appended(new, old)


def test_held_keys_of_another_dtype_are_promoted_and_those_of_another_batch_refused(device):
    new = [heads(device, 4, 64, torch.bfloat16)] * 2
    assert_appended(new, [heads(device, 9, 64, torch.float32)] * 2)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        append_keys(*new, *[heads(device, 9, 64, torch.bfloat16, batch=2)] * 2)


@pytest.mark.gpu
def test_it_takes_one_launch():
    operands = [heads("cuda", tokens, 64, torch.bfloat16) for tokens in (5, 5, 90, 90)]
    with launched_kernels() as names:
        append_keys(*operands)
    assert len(names) == 1 and "append_keys" in names[0]

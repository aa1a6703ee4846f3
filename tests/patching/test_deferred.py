"""A Deferred stands for its tensor in any use that it cannot fuse with."""

import operator

import pytest
import torch

from fastpatch.patching.rules.norm import DeferredNorm


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.ge])
def test_comparisons_are_elementwise(compare):
    norm, x = torch.nn.RMSNorm(8), torch.randn(3, 8).relu()
    torch.testing.assert_close(compare(DeferredNorm(norm, x), 0), compare(norm(x), 0))

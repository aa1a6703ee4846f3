"""Logits that are put off stand for their tensor in any use that they cannot follow."""

import operator

import pytest
import torch

from fastpatch.patching.loss.logits import project


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.ge])
def test_comparisons_are_elementwise(compare):
    x, weight = torch.randn(3, 8).relu(), torch.eye(8)
    torch.testing.assert_close(compare(project(x, weight, None, x.dtype), 0), compare(x, 0))

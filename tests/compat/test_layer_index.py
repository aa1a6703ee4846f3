"""The stand-in for a layer's index gives what the number gives, and reports each use."""

import operator

import pytest
import torch
from torch import nn

from fastpatch.compat import layer_index

UNARY = [int, float, bool, hash, repr, str, format, abs, operator.neg, operator.index, "{:02d}".format, range]
BINARY = "eq ne lt le gt ge add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor"


def assert_like_the_number(use):
    layer, reports = nn.Module(), []
    layer.layer_idx = 3
    with layer_index.watched(layer, 3, None, lambda: reports.append(1)) as twin:
        assert use(twin.layer_idx) == use(3)
    assert reports and layer.layer_idx == 3


@pytest.mark.parametrize("use", UNARY)
def test_a_use_of_the_index_alone(use):
    assert_like_the_number(use)


@pytest.mark.parametrize("function", [*(getattr(operator, name) for name in BINARY.split()), divmod])
def test_a_use_on_either_side_of_an_integer(function):
    assert_like_the_number(lambda index: function(index, 2))
    assert_like_the_number(lambda index: function(7, index))


@pytest.mark.parametrize("other", [2.5, torch.tensor(2.5)], ids=["float", "tensor"])
@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv, operator.lt])
def test_a_use_on_either_side_of_another_kind_of_number(function, other):
    assert_like_the_number(lambda index: function(index, other))
    assert_like_the_number(lambda index: function(other, index))

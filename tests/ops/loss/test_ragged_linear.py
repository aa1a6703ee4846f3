import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.loss.cross_entropy import cross_entropy
from fastpatch.ops.loss.ragged_linear import ragged_linear
from support import assert_as_accurate, doubled, with_gradients


@pytest.mark.parametrize("classes", [5, 203])
@pytest.mark.parametrize("has_our_loss", [False, True])
def test_it_is_a_linear_layer(device, classes, has_our_loss):
    tensors = [torch.randn(shape, device=device).bfloat16() / 2 for shape in ((3, 20, 32), (classes, 32), (classes,))]
    target, one = torch.randint(classes, (60,), device=device), torch.ones((), device=device)

    def stock_loss(logits):
        return F.cross_entropy(logits.view(-1, classes).double(), target).float()

    def our_loss(logits):
        return cross_entropy(logits.view(-1, classes), target, -100, "mean")

    ours = with_gradients(lambda *x: (our_loss if has_our_loss else stock_loss)(ragged_linear(*x)), tensors, one)
    stock, exact = (with_gradients(lambda *x: stock_loss(F.linear(*x)), x, one) for x in (tensors, doubled(tensors)))
    for results in zip(ours, stock, exact, strict=True):
        assert_as_accurate(*results, torch.bfloat16)

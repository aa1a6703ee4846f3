"""The cross-entropy of whole logits, against fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.loss.cross_entropy import cross_entropy, summarize_logits
from support import FLOATS, assert_rounded, laid_out, with_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("classes", "layout", "ignored", "reduction"),
    [
        (3, "", -100, "mean"),
        (1001, "", 7, "mean"),
        (4096, "offset", -1, "sum"),
        (17002, "", -100, "sum"),
        (264, "transposed", 264, "mean"),
        (264, "padded rows", -100, "mean"),
    ],
)
def test_the_loss_and_its_gradient(device, dtype, classes, layout, ignored, reduction):
    logits = (4 * torch.randn(37, classes, device=device)).to(dtype)
    logits[0, 1:] = logits[1, :-1:2] = -math.inf
    target = torch.randint(classes, (37,), device=device)
    target[:5] = torch.tensor([0, classes - 1, ignored, classes - 1, ignored])
    scale = torch.tensor(3.0, device=device)

    ours = with_gradients(lambda x: cross_entropy(laid_out(x, layout), target, ignored, reduction), [logits], scale)
    exact = with_gradients(
        lambda x: F.cross_entropy(x, target, ignore_index=ignored, reduction=reduction), [logits.double()], scale
    )
    torch.testing.assert_close(ours[0], exact[0].float())
    assert_rounded(ours[1], exact[1], roundings=4)


def test_a_second_derivative(device):
    logits, direction = torch.randn(2, 9, 21, device=device)
    target = torch.randint(21, (9,), device=device)

    def second(loss):
        def slope(x):
            return torch.autograd.grad(loss(x).square(), x, create_graph=True)[0]

        return with_gradients(slope, [logits], direction)

    ours = second(lambda x: cross_entropy(x, target, -100, "mean"))
    torch.testing.assert_close(ours, second(lambda x: F.cross_entropy(x, target)))


@pytest.mark.parametrize("wrong", [5, -1, -500])
def test_a_target_that_is_out_of_range_fails(wrong):
    with pytest.raises(IndexError, match="out of bounds"):
        cross_entropy(torch.randn(2, 5), torch.tensor([1, wrong]), -100, "mean")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows(device, value):
    logits = torch.randn(2, 512, device=device)
    logits[0, 77] = value
    (summary,) = summarize_logits(logits, torch.zeros(2, dtype=torch.long, device=device), False)
    assert summary[2].isnan().tolist() == [1, 0]

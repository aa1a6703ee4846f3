"""The cross-entropy's two passes over some columns, against fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.loss.cross_entropy import logit_gradient, summarize_logits
from support import FLOATS, assert_rounded, laid_out, with_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("columns", "layout"), [(1, ""), (1001, ""), (4096, "offset"), (9000, ""), (264, "transposed")]
)
def test_the_last_columns(device, dtype, columns, layout):
    logits = (4 * torch.randn(37, 50 + columns, device=device)).to(dtype)
    logits[0, 50:] = logits[1, 51::2] = -math.inf
    target = torch.randint(logits.shape[1], (37,), device=device)
    target[:4] = torch.tensor([49, 0, 50, 49 + columns])
    part, wide = laid_out(logits[:, 50:].contiguous(), layout), logits.double()

    peak, total, picked = summarize_logits(part, target, 50)
    torch.testing.assert_close(peak + total.log(), wide[:, 50:].logsumexp(1).float())
    assert torch.equal(picked, logits.gather(1, target[:, None])[:, 0].where(target >= 50, 0).float())

    whole = torch.stack([wide.amax(1), (wide - wide.amax(1, keepdim=True)).exp().sum(1)]).float()
    scale = torch.tensor(3.0, device=device)
    exact = with_gradients(lambda x: F.cross_entropy(x, target, reduction="sum"), [wide], scale)[1]
    assert_rounded(logit_gradient(part, target, whole, scale, 50), exact[:, 50:], roundings=4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows(device, value):
    logits = torch.randn(2, 512, device=device)
    logits[0, 77] = value
    assert summarize_logits(logits, torch.zeros(2, dtype=torch.long, device=device), 0)[1].isnan().tolist() == [1, 0]

"""Linear layers that are computed ahead, in another's launch."""

import pytest
import torch
from torch import nn

from fastpatch.generation import products


@pytest.mark.parametrize(
    ("second_run", "launches"),
    [
        (lambda x, a, b, c, d: [a(x), b(x), c(x), d(x)], [3, 1]),
        (lambda x, a, b, c, d: [a(x), d(x), b(x)], [3, 1]),
        (lambda x, a, b, c, d: [a(x), b(-x)], [3, 1]),
        (lambda x, a, b, c, d: [a(x), b(x.neg_())], [3, 1]),
    ],
    ids=["as noted", "other layers", "another input", "an overwritten input"],
)
@torch.no_grad()
def test_a_result_serves_only_its_own_operands(device, second_run, launches, monkeypatch):
    layers, x = [nn.Linear(16, 8, device=device) for _ in range(4)], torch.randn(2, 16, device=device)
    followers, seen, matvec = {}, [], products.matvec
    with products.DecodeProducts(followers):
        [layer(x) for layer in layers]
    monkeypatch.setattr(products, "matvec", lambda x, layers: seen.append(len(layers)) or matvec(x, layers))
    with products.DecodeProducts(followers):
        results = second_run(x.clone(), *layers)
    torch.testing.assert_close(results, second_run(x, *layers))
    assert seen == launches

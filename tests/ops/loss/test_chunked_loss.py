"""The chunked cross-entropy against fp64, over many chunks."""

import pytest
import torch
import torch.nn.functional as F

from fastpatch.ops.loss import chunked_loss
from support import FLOATS, assert_as_accurate, doubled, with_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("spread", "level", "chunk"), [(3, 0, 16), (10, 100, 48), (30, -100, 10)])
@pytest.mark.parametrize("is_confident", [False, True])
def test_logits_of_any_size(device, monkeypatch, dtype, spread, level, chunk, is_confident):
    monkeypatch.setattr(chunked_loss, "CHUNK_VALUES", 1)
    monkeypatch.setattr(chunked_loss, "ALIGNMENT", chunk)
    hidden, weight, bias = torch.randn(128, 64), torch.randn(4100, 64) * spread / 8, torch.randn(4100) + level
    target = (F.linear(hidden, weight, bias).argmax(1) if is_confident else torch.randint(4100, (128,))).to(device)
    tensors, one = [x.to(device, dtype) for x in (hidden, weight, bias)], torch.ones((), device=device)

    def plain(*tensors):
        logits = F.linear(*tensors)
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target, reduction="sum")

    ours = with_gradients(
        lambda *x: chunked_loss.summed_cross_entropy(*x, target, chunked_loss.unchanged), tensors, one
    )
    stock, exact = with_gradients(plain, tensors, one), with_gradients(plain, doubled(tensors), one)
    torch.testing.assert_close(ours[0], stock[0], atol=0, rtol=max(1e-5, torch.finfo(dtype).eps))
    for grads in zip(ours[1:], stock[1:], exact[1:], strict=True):
        assert_as_accurate(*grads)


def test_a_second_derivative(device):
    hidden, weight = torch.randn(2, 40, 16, device=device)
    target = torch.randint(40, (40,), device=device)

    def second(loss):
        return with_gradients(lambda x: torch.autograd.grad(loss(x), x, create_graph=True)[0], [hidden], weight)

    ours = second(lambda x: chunked_loss.summed_cross_entropy(x, weight, None, target, lambda y: y / 2))
    torch.testing.assert_close(ours, second(lambda x: F.cross_entropy(x @ weight.T / 2, target, reduction="sum")))


@pytest.mark.parametrize(("trains_weight", "products"), [(False, 2), (True, 3)])
def test_the_backward_pass_only_scales(device, trains_weight, products):
    hidden, weight = torch.randn(2, 40, 16, device=device)
    target = torch.randint(40, (40,), device=device)
    trained = [hidden.requires_grad_(), weight.requires_grad_()] if trains_weight else [hidden.requires_grad_()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = chunked_loss.summed_cross_entropy(hidden, weight, None, target, chunked_loss.unchanged) / 7
        first = torch.autograd.grad(loss, trained, retain_graph=True)
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == products
    assert all(map(torch.equal, first, torch.autograd.grad(loss, trained)))
    expected = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, target, reduction="sum") / 7, trained)
    torch.testing.assert_close(first, expected)


def test_a_capped_vocabulary_that_is_no_multiple_of_eight(device):
    tensors = [torch.randn(shape, device=device) for shape in ((50, 16), (43, 16), (43,))]
    target, scale = torch.randint(43, (50,), device=device), torch.tensor(0.3, device=device)
    ours = with_gradients(lambda *x: chunked_loss.summed_cross_entropy(*x, target, torch.tanh), tensors, scale)
    stock = with_gradients(lambda *x: F.cross_entropy(F.linear(*x).tanh(), target, reduction="sum"), tensors, scale)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)

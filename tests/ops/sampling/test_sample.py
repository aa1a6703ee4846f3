"""The sampler against transformers' warpers and torch.multinomial, under the same seed."""

import functools
import math

import pytest
import torch
import transformers

from fastpatch.ops.sampling.sample import sample
from support import FLOATS, laid_out

OFF = 2**31 - 1


@pytest.fixture(autouse=True)
def stable_sort_on_cpu(device, monkeypatch):
    """Which of equal logits top-p drops is up to torch.sort. On a GPU it keeps their order."""
    if device == "cpu":
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))


def stock_scores(logits, temperature, top_k, top_p, min_p):
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits.float())


settings = pytest.mark.parametrize(
    "settings",
    [
        (1.0, OFF, 1.0, 0.0),
        (0.3, OFF, 1.0, 0.0),
        (0.8, 50, 0.9, 0.0),
        (1.7, 3, 1.0, 0.0),
        (0.6, OFF, 0.73, 0.0),
        (1.0, OFF, 0.0, 0.0),
        (1.3, 900, 0.97, 0.05),
        (0.7, 256, 0.8, 0.01),
    ],
    ids=str,
)


@settings
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "shift"), [(97, 0), (9001, -30), (128256, 0)])
def test_a_seed_gives_stocks_tokens(device, settings, dtype, tokens, shift):
    logits = (torch.randn(6, tokens, device=device) * torch.logspace(-1, 1, 6, device=device)[:, None] + shift).to(
        dtype
    )
    logits[:, ::7] = -math.inf
    torch.manual_seed(1)
    expected = torch.multinomial(stock_scores(logits, *settings).softmax(-1), 1)
    torch.manual_seed(1)
    noise = torch.empty(logits.shape, device=device).exponential_()
    assert torch.equal(sample(laid_out(logits, "padded rows"), noise, *settings), expected)


@settings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spread", [0.7, 0.0])
def test_among_equal_logits_the_same_ones_are_kept(device, settings, dtype, spread):
    """Noise that favours a token enough shows whether it was kept. Both zeros count as equal."""
    logits = (torch.randn(1, 20011, device=device) * spread).round().to(dtype)
    kept = stock_scores(logits, *settings)[0].isfinite()
    least = (logits[0] == logits[0, kept].min()).nonzero()[:, 0]
    edge = int(kept[least].int().argmax())
    probed = torch.cat([least[max(edge - 2, 0) : edge + 2], least[-1:], logits.argmin(1)])
    noise = torch.ones(len(probed), 20011, device=device).scatter(1, probed[:, None], 1e-20)
    assert torch.equal(sample(logits.expand_as(noise), noise, *settings)[:, 0] == probed, kept[probed])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("filters", [(20, 0.9), (OFF, 1.0)])
def test_rows_without_a_distribution_give_no_token(device, dtype, filters):
    logits = torch.randn(5, 300, device=device).to(dtype)
    logits[0, 5], logits[1, 7], logits[2], logits[3, 9], logits[4, 11] = math.nan, math.inf, -math.inf, -math.nan, 99
    assert sample(logits, torch.ones(5, 300, device=device), 1.0, *filters, 0.0).flatten().tolist() == [-1] * 4 + [11]


@pytest.mark.parametrize("dtype", FLOATS)
def test_fewer_allowed_tokens_than_top_k(device, dtype):
    logits = torch.full((2, 5000), -math.inf, device=device, dtype=dtype)
    logits[:, [17, 4999]] = 0
    noise = torch.ones(2, 5000, device=device)
    noise[0, 17], noise[1, 4999], noise[:, 3] = 0.5, 0.5, 1e-20
    assert sample(logits, noise, 0.7, 20, 0.9, 0.0).flatten().tolist() == [17, 4999]


@pytest.mark.parametrize("dtype", FLOATS)
def test_at_a_tiny_temperature_the_noise_still_decides_among_equal_logits(device, dtype):
    logits, noise = torch.zeros(2, 5000, device=device, dtype=dtype), torch.ones(2, 5000, device=device)
    logits[:, [17, 4999]], noise[0, 17], noise[1, 4999] = 30, 0.99, 0.99
    assert sample(logits, noise, 1e-6, OFF, 1.0, 0.0).flatten().tolist() == [17, 4999]

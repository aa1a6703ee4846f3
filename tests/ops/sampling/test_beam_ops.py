"""The two ops of a beam search step, and greedy decoding's use of the first."""

import math

import pytest
import torch

from fastpatch.ops.sampling.beams import advance_beams
from fastpatch.ops.sampling.best_token import best_tokens
from fastpatch.ops.sampling.candidates import top_candidates
from support import FLOATS, LAYOUTS, laid_out, launched_kernels


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("vocabulary", [5, 4097, 128256])
def test_the_best_token_is_torchs_argmax(dtype, layout, vocabulary):
    scores = torch.randn(6, vocabulary, device="cuda").to(dtype)
    scores[1], scores[2], scores[3] = scores[1].round(), -math.inf, 0.0
    scores[3, 0], scores[4, 3::7], scores[4, 1], scores[5, -1] = -0.0, math.nan, math.inf, 9
    with launched_kernels() as names:
        tokens = best_tokens(laid_out(scores, layout))
    assert torch.equal(tokens, scores.argmax(-1, keepdim=True))
    assert names == ["best_of_slice", "best_of_row"]


@pytest.mark.parametrize(
    ("prompts", "beams", "vocabulary", "count"), [(1, 4, 128256, 8), (3, 2, 97, 6), (2, 5, 4099, 32), (1, 20, 300, 40)]
)
@pytest.mark.parametrize("kind", ["distinct", "ties", "neighbours", "forced", "nan"])
def test_the_best_candidates(device, prompts, beams, vocabulary, count, kind):
    scores, beam_scores = torch.randn(prompts * beams, vocabulary), torch.randn(prompts, beams)
    if kind == "ties":
        scores, beam_scores = scores.round(), beam_scores.round()
    elif kind == "neighbours":
        scores[:, ::256] += 10
    elif kind == "forced":
        scores[:, :-1], beam_scores[:, 1:] = -math.inf, -1e9
    elif kind == "nan":
        scores[0, 0] = scores[-1, -1] = math.nan
    totals = (scores + beam_scores.view(-1, 1)).view(prompts, -1)
    values, indices = (x.cpu() for x in top_candidates(scores.to(device), beam_scores.to(device), count))
    for found in values, totals.gather(1, indices):
        torch.testing.assert_close(found, totals.topk(count).values, rtol=0, atol=0, equal_nan=True)
    assert all(len(set(row)) == count for row in indices.tolist())


@pytest.mark.parametrize("length", [0, 3, 700])
@pytest.mark.parametrize("by_token", [True, False])
def test_the_best_that_do_not_stop_go_on(device, length, by_token):
    scores = torch.tensor([[-1.0, -2, -3, -4], [-8, -5, -7, -6]], device=device)
    indices = torch.tensor([[19, 13, 4, 5], [1, 12, 8, 3]], device=device)
    stopping = [[1, 0, 0, 0], [0, 0, 1, 0]]
    ends, stops = torch.tensor([9, 8], device=device), torch.tensor(stopping, device=device)
    text = laid_out(torch.randint(10, (4, length), device=device), "padded rows")
    longer, beam_scores, parents, summary = advance_beams(
        scores, indices, text, *((ends, None) if by_token else (None, stops)), 10
    )
    assert parents.tolist() == [1, 0, 3, 2] and beam_scores.tolist() == [[-2, -3], [-5, -6]]
    assert torch.equal(longer[:, :-1], text[parents]) and longer[:, -1].tolist() == [3, 4, 2, 3]
    assert summary.transpose(0, 1).tolist() == [
        scores.tolist(),
        (indices // 10).tolist(),
        (indices % 10).tolist(),
        stopping,
        [[1, 2, 0, 0], [1, 3, 0, 0]],
    ]

"""The repeat penalty against transformers' four processors."""

import pytest
import torch
import transformers

from fastpatch.ops.sampling.repeats import penalize_repeats
from support import FLOATS, laid_out

sizes = pytest.mark.parametrize(("vocabulary", "length"), [(97, 3), (9001, 1300)])


def scores_and_text(device, vocabulary, length, dtype=torch.float32):
    """The text uses few tokens, at both ends of the vocabulary, so that n-grams recur."""
    text = torch.randint(-4, 4, (4, length), device=device) % vocabulary
    return laid_out(torch.randn(4, vocabulary, device=device).to(dtype), "padded rows"), laid_out(text, "padded rows")


@sizes
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_token_is_penalised_once(device, vocabulary, length, dtype):
    scores, text = scores_and_text(device, vocabulary, length, dtype)
    text[:, ::2] = torch.randint_like(text[:, ::2], vocabulary)
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(text, scores.float())
    torch.testing.assert_close(penalize_repeats(scores, text, text[..., None], None, 1.3), expected)


@sizes
@pytest.mark.parametrize("size", [1, 2, 3])
def test_ngrams_of_the_text(device, vocabulary, length, size):
    scores, text = scores_and_text(device, vocabulary, length)
    expected = transformers.NoRepeatNGramLogitsProcessor(size)(text, scores)
    assert torch.equal(penalize_repeats(scores, text, text.unfold(1, size, 1), None, None), expected)


@sizes
def test_rows_that_share_the_ngrams_of_a_source(device, vocabulary, length):
    (scores, text), source = scores_and_text(device, vocabulary, length), scores_and_text(device, vocabulary, 40)[1][:2]
    expected = transformers.EncoderNoRepeatNGramLogitsProcessor(2, source)(text, scores)
    assert torch.equal(penalize_repeats(scores, text, source.unfold(1, 2, 1), None, None), expected)
    assert expected.isinf().any()


def test_starts_and_ids_outside_the_vocabulary(device):
    text = torch.tensor([[0, 1, 5, -1, 2], [0, 1, 2**40, 3, 3], [0, 1, 2, 3, 4]], device=device)
    starts = torch.tensor([0, 2, 9], device=device)
    out = penalize_repeats(torch.ones(3, 5, device=device), text, text[..., None], starts, 2.0)
    assert out.tolist() == [[0.5, 0.5, 0.5, 1, 1], [1, 1, 1, 0.5, 1], [1] * 5]

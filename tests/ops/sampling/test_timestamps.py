"""Whisper's timestamp rules against transformers' processor."""

import itertools
import math

import pytest
import torch
import transformers

from fastpatch.ops.sampling.timestamps import constrain_timestamps
from support import laid_out


@pytest.mark.parametrize("length", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("vocabulary", "first", "dtype", "weighs"),
    [(90, 60, torch.float32, True), (90, 60, torch.bfloat16, False), (51865, 50364, torch.float16, True)],
)
def test_every_pattern_of_words_and_timestamps(device, length, vocabulary, first, dtype, weighs):
    choices = [(5 + place, first + 9 - 2 * place) for place in range(length)]
    text = torch.tensor([(1, first + 20, *row) for row in itertools.product(*choices)] * 3, device=device)
    scores = torch.randn(len(text), vocabulary, device=device)
    scores[::3, first:] -= 6  # in these rows a word is likelier
    scores[-1, 7] = math.nan
    config = transformers.GenerationConfig(eos_token_id=first - 10)
    config.no_timestamps_token_id, config.max_initial_timestamp_index = first - 1, 4
    scores = laid_out(scores.to(dtype), "padded rows")
    expected = transformers.WhisperTimeStampLogitsProcessor(config, 2, weighs)(text, scores.float())
    out = constrain_timestamps(scores, laid_out(text, "padded rows"), 2, first, first - 10, first + 4, weighs)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)

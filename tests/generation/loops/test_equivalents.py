"""Which processors count as known, and that ours give their values."""

import math

import pytest
import torch
import transformers as T

from fastpatch.compat import processors
from fastpatch.generation.loops.equivalents import equivalent


def known(device):
    source, whisper = torch.randint(4, (4, 9), device=device), T.GenerationConfig(eos_token_id=1)
    whisper.no_timestamps_token_id, whisper.max_initial_timestamp_index = 1, 1
    return [
        T.RepetitionPenaltyLogitsProcessor(1.3),
        T.RepetitionPenaltyLogitsProcessor(0.6, prompt_ignore_length=2),
        T.EncoderRepetitionPenaltyLogitsProcessor(1.3, source),
        T.EncoderRepetitionPenaltyLogitsProcessor(1.3, source[:2]),
        T.NoRepeatNGramLogitsProcessor(3),
        T.EncoderNoRepeatNGramLogitsProcessor(3, source[:2]),
        T.EncoderNoRepeatNGramLogitsProcessor(3, source[:, :2]),
        T.MinLengthLogitsProcessor(3, [1, 99], device),
        T.MinNewTokensLengthLogitsProcessor(2, 2, 1, device),
        T.SuppressTokensLogitsProcessor([-1, 2, 6], device),
        T.SuppressTokensLogitsProcessor([], device),
        T.SuppressTokensAtBeginLogitsProcessor([0, 3], 2, device),
        T.ForcedBOSTokenLogitsProcessor(2),
        T.ForcedEOSTokenLogitsProcessor(5, [1, 2], device),
        T.NoBadWordsLogitsProcessor([[1], [2, 3], [0, 1, 2], [3, 3]]),
        T.SequenceBiasLogitsProcessor({(1,): 0.5, (2, 1): -2.0, (3, 1): 1.0, (0, 2, 1): 4.0}),
        T.SequenceBiasLogitsProcessor({(1,): 0.5}),
        T.WhisperTimeStampLogitsProcessor(whisper, 2),
        T.InfNanRemoveLogitsProcessor(),
        T.LogitNormalization(),
        T.TemperatureLogitsWarper(0.5),
        T.TopKLogitsWarper(2, filter_value=-9.0),
        T.TopPLogitsWarper(0.7),
        T.MinPLogitsWarper(0.3),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ours_give_stocks_values_at_every_length(device, dtype):
    for stock in known(device):
        description = processors.describe(stock)
        assert description is not None, stock
        ours = equivalent(description, stock, torch.empty(4, 6, device=device, dtype=dtype))
        for length in [1, 2, 3, 4, 5, 30] * 4:
            text, scores = torch.randint(4, (4, length), device=device), torch.randn(4, 6, device=device).to(dtype)
            scores[0, 1], scores[1, 2], scores[2, 3] = math.nan, math.inf, -math.inf
            given = scores.clone()
            found = ours(text, given).float()
            torch.testing.assert_close((found, given), (stock(text, scores.float()), scores), equal_nan=True)


def test_what_may_behave_otherwise_is_unknown(monkeypatch):
    class TemperatureLogitsWarper(T.TemperatureLogitsWarper):
        pass

    lacking, extended = T.TemperatureLogitsWarper(0.5), T.TemperatureLogitsWarper(0.5)
    del lacking.temperature
    extended.schedule = [1.0]
    assert [processors.describe(each) for each in (TemperatureLogitsWarper(0.5), lacking, extended)] == [None] * 3
    monkeypatch.setattr(T.TemperatureLogitsWarper, "__call__", lambda _, text, scores: scores)
    assert processors.describe(T.TemperatureLogitsWarper(0.5)) is None


def test_a_subclass_of_a_criterion_is_unknown():
    class Ending(T.EosTokenCriteria):
        pass

    found = [processors.describe_criteria(T.StoppingCriteriaList([kind(3)])) for kind in (T.EosTokenCriteria, Ending)]
    assert [(each.are_all_known, each.pads) for each in found] == [(True, True), (False, True)]

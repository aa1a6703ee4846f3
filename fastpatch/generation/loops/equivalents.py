"""Our versions of the known logits processors. Each takes a launch or a few, and none waits for the GPU.

They accept scores in any float type, leave them unchanged, and return the values that stock gets from an fp32 copy.
"""

import math

import torch
from torch import Tensor

from fastpatch.compat.processors import (
    Bias,
    Description,
    Finite,
    Processor,
    SourceRepeats,
    Stateless,
    Suppression,
    TextRepeats,
    Timestamps,
)
from fastpatch.generation.loops.transfer import upload
from fastpatch.ops.sampling.repeats import penalize_repeats
from fastpatch.ops.sampling.timestamps import constrain_timestamps


def equivalent(description: Description, stock: Processor, like: Tensor) -> Processor:
    """A processor for scores with the shape and device of `like`. It calls `stock` for the cases that it leaves out."""

    def in_fp32(text: Tensor, scores: Tensor) -> Tensor:
        return stock(text, scores.float())

    rows, vocabulary = like.shape
    match description:
        case Suppression():
            return _suppression(description, like)
        case TextRepeats(starts=starts) if isinstance(starts, int) or starts.shape == (rows,):
            return _text_repeats(description, like)
        # Versions differ on which rows the encoder's penalty reaches when there are several for each prompt.
        case SourceRepeats(ngrams, penalty) if len(ngrams) == rows or (penalty is None and rows % len(ngrams) == 0):
            return _source_repeats(description, like)
        case Bias(sequences) if all(max(sequence) < vocabulary for sequence in sequences):
            return _bias(description, in_fp32, like)
        case Timestamps(first_timestamp=first) if 0 < first < vocabulary:
            return _timestamps(description, vocabulary)
        case Finite():
            return lambda _, scores: scores.float().nan_to_num()
        case Stateless(lengths):
            return lambda text, scores: in_fp32(text, scores) if text.shape[1] in lengths else scores
    return in_fp32


def _suppression(rule: Suppression, like: Tensor) -> Processor:
    vocabulary = like.shape[1]
    tokens = upload([token for token in rule.tokens if 0 <= token < vocabulary], torch.long, like.device)
    mask = like.new_zeros(vocabulary, dtype=torch.bool).index_fill_(0, tokens, True)
    lowest = like.new_full((), -math.inf)  # unlike masked_fill, `where` then takes one launch
    return lambda text, scores: torch.where(mask, lowest, scores) if text.shape[1] in rule.lengths else scores


def _text_repeats(rule: TextRepeats, like: Tensor) -> Processor:
    each_row = [rule.starts] * len(like) if isinstance(rule.starts, int) else rule.starts
    starts = upload(each_row, torch.long, like.device)

    def process(text: Tensor, scores: Tensor) -> Tensor:
        if text.shape[1] < rule.size:
            return scores
        text = text.long()
        return penalize_repeats(scores, text, text.unfold(1, rule.size, 1), starts, rule.penalty)

    return process


def _source_repeats(rule: SourceRepeats, like: Tensor) -> Processor:
    ngrams = upload(rule.ngrams, torch.long, like.device)

    def process(text: Tensor, scores: Tensor) -> Tensor:
        if text.shape[1] < ngrams.shape[2] - 1:
            return scores
        return penalize_repeats(scores, text.long(), ngrams, None, rule.penalty)

    return process


def _bias(rule: Bias, stock: Processor, like: Tensor) -> Processor:
    def table(values: list, dtype: torch.dtype = torch.long) -> Tensor:
        return upload(values, dtype, like.device)

    singles = {sequence[0]: bias for sequence, bias in rule.sequences.items() if len(sequence) == 1}
    constant = like.new_zeros(1, like.shape[1], dtype=torch.float32)
    constant.index_add_(1, table(list(singles)), table([list(singles.values())], torch.float32))
    phrases = {sequence: bias for sequence, bias in rule.sequences.items() if len(sequence) > 1}
    if not phrases:
        return lambda _, scores: scores + constant

    longest = max(map(len, phrases))
    padded = table([(-1,) * (longest - len(phrase)) + phrase for phrase in phrases])
    beginnings, lasts, biases = padded[:, :-1], padded[:, -1], table(list(phrases.values()), torch.float32)
    is_padding, constant, zero = beginnings < 0, constant.expand(like.shape), biases.new_zeros(())

    def process(text: Tensor, scores: Tensor) -> Tensor:
        if text.shape[1] < longest:  # versions differ on a phrase that would span the whole text
            return stock(text, scores)
        matches = ((text[:, None, 1 - longest :] == beginnings) | is_padding).all(-1)
        return scores + constant.index_add(1, lasts, biases.where(matches, zero))

    return process


def _timestamps(rule: Timestamps, vocabulary: int) -> Processor:
    last_opening = vocabulary if rule.latest_opening is None else rule.first_timestamp + rule.latest_opening
    settings = rule.start, rule.first_timestamp, rule.end_token, last_opening, rule.weighs
    return lambda text, scores: constrain_timestamps(scores, text.long(), *settings)

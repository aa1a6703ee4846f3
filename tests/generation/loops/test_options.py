"""Seeded mixes of generation options give stock's tokens, scores and beams in fp32."""

import random

import pytest

from calls import families, pair
from fastpatch.compat import processors
from outcomes import assert_like_stock, outcome, tokenizer


def draw_options(draw, common, searches):
    """`common` holds rows of tokens that the model likes, so that the options come into play."""

    def phrase(length):
        row = draw.choice(common)
        start = draw.randrange(len(row) - length)
        return row[start : start + length]

    def tokens(count):
        return sorted({phrase(1)[0] for _ in range(count)})

    choices = {
        "repetition_penalty": draw.choice([0.7, 1.4]),
        "encoder_repetition_penalty": draw.choice([0.8, 1.5]),
        "no_repeat_ngram_size": draw.randint(1, 3),
        "encoder_no_repeat_ngram_size": draw.randint(1, 2),
        draw.choice(["min_new_tokens", "min_length"]): draw.randint(2, 7),
        "suppress_tokens": tokens(2),
        "begin_suppress_tokens": [row[0] for row in common],
        "forced_bos_token_id": 7,
        "bad_words_ids": [[200], phrase(1), phrase(2), phrase(3)],
        "sequence_bias": [[phrase(length), draw.uniform(-3, 3)] for length in (1, 2, 2, 3)],
        "remove_invalid_values": True,
        "renormalize_logits": True,
        "pad_token_id": 3,
    }
    options = {name: value for name, value in choices.items() if draw.random() < 0.3}
    if draw.random() < 0.8:
        options["eos_token_id"] = tokens(draw.randint(1, 3))
        if draw.random() < 0.2 and "suppress_tokens" not in options:
            options["forced_eos_token_id"] = options["eos_token_id"][0]
    if draw.random() < 0.15:
        options |= {"stop_strings": [f"w{token}" for token in tokens(2)], "tokenizer": tokenizer()}
    if searches:
        beams = draw.choice([2, 4])
        options |= {"num_beams": beams, "num_return_sequences": draw.choice([1, 2, beams])}
        options |= {"length_penalty": draw.choice([-0.5, 0.0, 1.0, 2.0])}
        options |= {"early_stopping": draw.choice([False, True, "never"])}
    if draw.random() < (0.3 if searches else 0.6):
        # Beam sampling needs more tokens than it draws, or the rest are ties at -inf.
        warpers = {"temperature": draw.choice([0.7, 1.6]), "top_k": draw.choice([0, 30 if searches else 5])}
        warpers |= {} if searches else {"top_p": 0.8, "min_p": 0.1, "num_return_sequences": 2}
        options |= {"do_sample": True} | {name: value for name, value in warpers.items() if draw.random() < 0.6}
    for name in "return_dict_in_generate", "output_scores", "output_logits":
        options[name] = draw.random() < 0.6
    return options


@families
@pytest.mark.parametrize("searches", [False, True], ids=["one beam", "beams"])
@pytest.mark.parametrize("seed", range(3))
def test_options(device, model_type, searches, seed, monkeypatch):
    monkeypatch.setattr(processors, "call_unknown", None)
    ours, stock = pair(device, model_type)
    common = outcome(stock, num_beams=2, no_repeat_ngram_size=2)["sequences"][:, -10:].tolist()
    draw = random.Random(seed)
    for _ in range(8):
        options = draw_options(draw, common, searches)
        print(options)
        assert_like_stock(ours, stock, **options)

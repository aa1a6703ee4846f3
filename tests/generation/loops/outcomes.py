"""Runs a call on a patched model and on stock, and compares all that its caller could see."""

from unittest import mock

import torch

from calls import Listener, generate
from fastpatch import patch_report
from fastpatch.generation.loops.scoring import Scorer
from support import word_tokenizer

SAMPLING = {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def tokenizer():
    words = word_tokenizer()
    words.add_tokens(["abcdef"])  # stop strings find each token's text by decoding it after this one
    return words


def outcome(model, **options):
    """The results by name, what a streamer heard, and the next random numbers."""
    streamer = Listener()
    defaults = {"min_new_tokens": None, "eos_token_id": None} | (
        {} if "num_beams" in options else {"streamer": streamer}
    )
    result = generate(model, **defaults | options)
    result = {"sequences": result} if isinstance(result, torch.Tensor) else result
    found = {name: result.get(name) for name in ("sequences", "scores", "logits", "sequences_scores", "beam_indices")}
    return found | {"heard": streamer.heard, "next": [torch.rand(3, device=d).tolist() for d in ("cpu", model.device)]}


def assert_equal(ours, stock):
    for name, expected in stock.items():
        if isinstance(expected, list):
            assert ours[name] == expected, name
        else:
            tolerance = 0 if name in ("sequences", "beam_indices") else 1e-3
            torch.testing.assert_close(ours[name], expected, atol=tolerance, rtol=tolerance)


def assert_like_stock(ours, stock, *, make_options=dict, **options):
    """`make_options` gives each model its own objects. Our loop must run, and replay unless it ends at once."""
    with mock.patch.object(Scorer, "receive", autospec=True, side_effect=Scorer.receive) as receive:
        found = outcome(ours, **options, **make_options())
    assert receive.call_count
    assert receive.call_count < 4 or patch_report(ours).replayed, patch_report(ours).replay_reason
    assert_equal(found, outcome(stock, **options, **make_options()))
    return found

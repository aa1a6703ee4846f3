"""generate with output_attentions, whose steps replay."""

import pytest
import torch
import transformers

from calls import assert_same, generate, pair
from fastpatch import patch_report

FIELDS = "attentions", "decoder_attentions", "cross_attentions", "encoder_attentions"


def eager_pair(device, model_type, **overrides):
    """On transformers 5.17, each stack of T5's has a config of its own."""
    models = pair(device, model_type, **overrides)
    for module in (x for model in models for x in model.modules() if isinstance(x, transformers.PreTrainedModel)):
        module.config._attn_implementation = "eager"
    return models


def weights_of(result):
    return {name: result[name] for name in FIELDS if name in result}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5", "bart"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"eos_token_id": list(range(3, 64, 4)), "min_new_tokens": 4}]
)
def test_each_step_returns_stocks_weights(device, model_type, options):
    ours, stock = eager_pair(device, model_type)
    earlier = []
    for rows, cut in (2, 0), (2, 2), (3, 1):
        earlier.append(assert_same(ours, stock, rows=rows, cut=cut, output_attentions=True, **options))
    for found, expected in earlier:
        assert all(map(len, weights_of(found).values())) and weights_of(found)
        torch.testing.assert_close(weights_of(found), weights_of(expected), atol=1e-4, rtol=1e-3)


def test_once_a_window_is_full_the_weights_are_stocks_all_the_same(device):
    ours, stock = eager_pair(device, "mistral", sliding_window=20)
    found, expected = (generate(x, 24, output_attentions=True, return_dict_in_generate=True) for x in (ours, stock))
    torch.testing.assert_close(found.attentions, expected.attentions, atol=1e-4, rtol=1e-3)
    assert patch_report(ours).replayed


def test_sdpa_gives_no_weights_as_in_stock(device):
    found, expected = assert_same(*pair(device), output_attentions=True)
    assert found.attentions == expected.attentions

"""Replayed steps of models whose caches keep compressed states for an indexer."""

import pytest
import torch
import transformers
from paging import pair, ragged

from calls import LOGITS, assert_same_caches
from fastpatch import patch_report

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "DynamicCompressedLayer"), reason="this transformers has no such cache"
)


def compressed_states(result):
    return [(getattr(x, "compressed_states", None), getattr(x, "compression_tails", None)) for x in result.cache.layers]


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "qwen4_text", "glm_moe_dsa"])
@pytest.mark.parametrize("beams", [1, 2])
def test_they_replay_with_stocks_logits_and_cache(device, model_type, beams):
    ours, stock = pair(device, model_type)
    for lengths in [22, 3, 17], [9, 30, 16]:
        options = ragged(ours, lengths) | LOGITS | {"max_new_tokens": 14, "num_beams": beams}
        results = [model.generate(**options) for model in (ours, stock)]
        assert patch_report(ours).replayed
        assert torch.equal(*(result.sequences for result in results))
        torch.testing.assert_close(*(result.logits for result in results), atol=1e-3, rtol=1e-3)
        assert_same_caches(*results)
        torch.testing.assert_close(*map(compressed_states, results), atol=1e-3, rtol=1e-3)

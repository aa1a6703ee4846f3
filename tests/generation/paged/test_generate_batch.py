"""transformers' generate_batch on a patched model."""

import copy
import dataclasses
import pickle

import pytest
import torch
import transformers
from paging import pair
from transformers import ContinuousBatchingConfig, GenerationConfig

from fastpatch import patch_report, unpatch_model

SMALL = {"num_blocks": 16, "max_batch_tokens": 64, "use_cuda_graph": False}
SMALL |= {"auto_switch_to_flash": False} if hasattr(ContinuousBatchingConfig, "auto_switch_to_flash") else {}


def run(model, config=None, sizes=None, **options):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 60, (length,), generator=generator).tolist() for length in (5, 70, 1, 12, 33, 5)]
    config = GenerationConfig(**{"max_new_tokens": 9, "eos_token_id": [7, 21, 40], "do_sample": False} | (config or {}))
    return model.generate_batch(prompts, config, ContinuousBatchingConfig(**SMALL | (sizes or {})), **options)


def without_times(results):
    return [(key, dataclasses.replace(x, created_time=0, lifespan=())) for key, x in results.items()]


@pytest.mark.parametrize(
    ("config", "sizes", "most_rows"),
    [
        ({}, {}, 6),
        ({"do_sample": True, "top_k": 1, "temperature": 0.7}, {}, 6),
        ({"eos_token_id": None}, {"max_requests_per_batch": 2}, 2),
    ],
)
def test_a_plain_call_runs_on_pages_with_stocks_results(device, steps, config, sizes, most_rows):
    ours, stock = pair(device)
    assert without_times(run(ours, config, sizes)) == without_times(run(stock, config, sizes))
    assert max(steps.rows) == most_rows and patch_report(ours).replayed and not steps.live_pages


@pytest.mark.parametrize(
    ("config", "sizes", "options"),
    [({}, {"return_logprobs": True}, {}), ({}, {}, {"record_timestamps": True}), ({"max_new_tokens": 200}, {}, {})],
)
def test_any_other_call_is_transformers_own(device, steps, config, sizes, options):
    ours, stock = pair(device)
    found, expected = (run(model, config, sizes, **options).values() for model in (ours, stock))
    for a, b in zip(found, expected, strict=True):
        assert a.generated_tokens == b.generated_tokens and len(a.timestamps or ()) == len(b.timestamps or ())
        assert a.logprobs == pytest.approx(b.logprobs, abs=1e-3)
    assert not steps.rows


def test_a_copy_has_its_own_and_unpatching_removes_it(steps):
    ours, _ = pair("cpu")
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        run(twin)
        assert patch_report(twin).replayed and not patch_report(ours).replayed
    assert unpatch_model(ours).generate_batch.__func__ is transformers.GenerationMixin.generate_batch

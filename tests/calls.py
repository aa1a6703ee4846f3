"""What the generation tests share."""

import copy

import pytest
import torch

import half_products
import tiny_models
from fastpatch import patch_model, patch_report
from support import launched_kernels, tiny

families = pytest.mark.parametrize("model_type", ["llama", "t5"])
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def pair(device, model_type="llama", dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **overrides)
    return patch_model(copy.deepcopy(stock)), stock


def prompts(model, rows=2, cut=0):
    inputs = tiny_models.inputs(model, padded=True, rows=rows)
    return {name: x[:, cut:] for name, x in inputs.items() if name != "decoder_input_ids"}


@half_products.through_fp32()
def forced(model, tokens, **inputs):
    """The step logits along given tokens."""

    def force(so_far, scores):
        return torch.full_like(scores, -1e9).scatter(1, tokens[:, so_far.shape[1], None], 0)

    options = {"max_length": tokens.shape[1], "eos_token_id": None, "do_sample": False, "logits_processor": [force]}
    return torch.stack(model.generate(**inputs, **options, **LOGITS).logits)


def generate(model, new=10, rows=2, cut=0, **options):
    inputs = prompts(model, rows, cut)
    torch.manual_seed(1)
    return model.generate(**inputs | {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False} | options)


def assert_same(ours, stock, replayed=True, **options):
    results = [generate(model, **LOGITS, **options) for model in (ours, stock)]
    assert patch_report(ours).replayed == replayed, patch_report(ours).replay_reason
    assert torch.equal(*(result.sequences for result in results))
    torch.testing.assert_close(*(result.logits for result in results), atol=1e-3, rtol=1e-3)
    return results


def idle_entries(graphs):
    return [slot.entry for state in graphs.states for slot in state.slots if slot.entry and not slot.is_leased]


def recorded_steps(model):
    """Those of the model's idle graphs."""
    return [step for entry in idle_entries(model.generate.graphs) for step in entry.steps.values()]


def kernels_of_a_step(model):
    step = recorded_steps(model)[0]
    with launched_kernels() as names:
        step.graph.replay()
    return names


def cache_tensors(cache):
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if hasattr(cache, "is_updated") else [cache]
    layers = [layer for part in parts for layer in part.layers]
    states = "keys", "values", "conv_states", "recurrent_states"
    counts = "cumulative_length", "cumulative_length_linear"
    return [
        [*(getattr(x, name, None) for name in states), *(int(getattr(x, name, 0)) for name in counts)] for x in layers
    ]


def assert_same_caches(*results):
    caches = [result["cache" if "cache" in result.keys() else "past_key_values"] for result in results]  # noqa: SIM118
    torch.testing.assert_close(*map(cache_tensors, caches), atol=1e-3, rtol=1e-3)


class Listener:
    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens.tolist())

    def end(self):
        self.heard.append("end")

    def __call__(self, tokens, scores):
        self.heard.append(tokens.tolist())
        return scores.roll(1, -1)


class FailingListener(Listener):
    """Raises `error` at its seventh put, in the midst of decoding."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def put(self, tokens):
        super().put(tokens)
        if len(self.heard) == 7:
            raise self.error

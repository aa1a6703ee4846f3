"""A callback that uses the cache which its caller passed in finds it as stock has it, and its changes count."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

from calls import LOGITS, Listener, cache_tensors, generate, pair
from fastpatch import patch_report
from fastpatch.generation.session import Session
from fastpatch.ops.core.garbage import without_garbage_collection

NEW = 8


def scale(cache, layers, seen):
    for layer in layers:
        layer.values = layer.values * 0.8


def scale_in_place(cache, layers, seen):
    layers[-1].values.mul_(0.8)


def evict(cache, layers, seen):
    for layer in layers:
        layer.keys, layer.values = layer.keys[:, :, -6:], layer.values[:, :, -6:]


USES = {
    "replaces": scale,
    "changes in place": scale_in_place,
    "evicts": evict,
    "crops": lambda cache, layers, seen: cache.crop(-1),
    "keeps": lambda cache, layers, seen: seen.append(layers[0].keys[:, :, -2:]),
    "copies": lambda cache, layers, seen: seen.append(cache_tensors(copy.deepcopy(cache))),
    "measures": lambda cache, layers, seen: seen.append(cache.get_seq_length()),
}


class Streamer(Listener):
    def __init__(self, act):
        super().__init__()
        self._act = act

    def put(self, tokens):
        if tokens.dim() == 1:  # The prompt comes before the cache has any keys.
            self._act()


CALLBACKS = {
    "a processor": lambda act: {"logits_processor": [lambda _, scores: (act(), scores)[1]]},
    "a criterion": lambda act: {"stopping_criteria": [lambda text, _: (act(), text[:, 0] < 0)[1]]},
    "a streamer": lambda act: {"streamer": Streamer(act)},
    "a processor of beams": lambda act: CALLBACKS["a processor"](act) | {"num_beams": 2},
}


def new_cache(model):
    cache = transformers.DynamicCache(config=model.config)
    is_paired = model.config.is_encoder_decoder
    return transformers.EncoderDecoderCache(cache, copy.deepcopy(cache)) if is_paired else cache


def run(model, use, callback, turns):
    """The callback uses the cache at these of its turns. A second call follows, on the same graph."""
    cache, seen, count = new_cache(model), [], iter(range(NEW))
    layers = list(getattr(cache, "self_attention_cache", cache).layers)
    options = CALLBACKS[callback](lambda: next(count) in turns and USES[use](cache, layers, seen))
    output = generate(model, new=NEW, past_key_values=cache, attention_mask=None, **options, **LOGITS)
    generate(model, new=NEW, cut=1, attention_mask=None, num_beams=options.get("num_beams", 1))
    assert all(
        type(x) is type(y) for x, y in zip((cache, *layers), (new_cache(model), *stock_layers(model)), strict=True)
    )
    return output.sequences, output.logits, cache_tensors(cache), seen


def stock_layers(model):
    return transformers.DynamicCache(config=model.config).layers


@pytest.mark.parametrize("turns", [(0,), (3, 4, NEW - 1)], ids=["first", "later"])
@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("use", USES)
def test_a_callback_uses_the_cache(device, use, callback, turns):
    ours, stock = pair(device)
    generate(ours, attention_mask=None, num_beams=2 if "beams" in callback else 1)
    torch.testing.assert_close(*(run(model, use, callback, turns) for model in (ours, stock)), atol=1e-3, rtol=1e-3)
    assert patch_report(ours).replayed


@pytest.mark.parametrize("use", ["replaces", "keeps"])
@pytest.mark.parametrize("model_type", ["t5", "mistral"])
def test_paired_caches_and_windows(device, model_type, use):
    results = [run(model, use, "a streamer", (3, 5)) for model in pair(device, model_type)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_a_callback_that_leaves_the_cache_alone_costs_no_copy_and_keeps_nothing(device, callback, monkeypatch):
    ours, handed_back = pair(device)[0], []
    monkeypatch.setattr(Session, "hand_back_cache", handed_back.append)
    for _ in range(2):
        gc.collect()
        with without_garbage_collection():
            cache = new_cache(ours)
            generate(ours, new=NEW, past_key_values=cache, **CALLBACKS[callback](lambda: None))
            cache = weakref.ref(cache)
            assert cache() is None
    assert not handed_back and patch_report(ours).replay_reason == f"{NEW - 1} steps were replayed"

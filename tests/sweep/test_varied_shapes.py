"""A deep model of every architecture, through a job in which no two calls have one shape."""

import copy
import random
import weakref

import pytest
import torch

import expectations
import tiny_models
from calls import LOGITS
from fastpatch import patch_model, patch_report
from fastpatch.generation.state import cache as static_cache
from fastpatch.ops.core.garbage import without_garbage_collection

pytestmark = [
    pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes"),
    pytest.mark.usefixtures("replay_on_cpu"),
]

DEPTH = 6  # A check then leaves some equal layers out.
IN_CI = "llama", "gemma2", "gpt_neox", "falcon", "bloom", "mbart"
ARCHITECTURES = [
    pytest.param(task, model_type, marks=() if model_type in IN_CI else pytest.mark.large)
    for task, model_type in tiny_models.architectures()
]


@pytest.fixture
def stock(device, task, model_type, monkeypatch):
    monkeypatch.setattr(static_cache, "SMALLEST_CAPACITY", 16)  # Short texts then cross several capacities.
    for overrides in {"num_hidden_layers": DEPTH}, {}:
        try:
            return tiny_models.build(task, model_type, **overrides).to(device)
        except tiny_models.CannotShrink as error:
            reason = str(error)
    pytest.skip(reason)


def tokens(model, rows, length):
    return torch.randint(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN, (rows, length), device=model.device)


def random_batch(model, shapes, side):
    """The tiny models' windows and chunks hold 8 tokens."""
    rows, length = shapes.randint(1, 4), shapes.choice([1, 2, 3, 7, 8, 9, *range(10, 40, 5)])
    lengths = [length, *(shapes.randint(1, length) if side else length for _ in range(rows - 1))]
    mask = (torch.arange(length) < torch.tensor(lengths)[:, None]).long().to(model.device)
    return {"input_ids": tokens(model, rows, length), "attention_mask": mask.flip(1) if side == "left" else mask}


def if_stock_runs(call, stock):
    """Some architectures cannot take some shapes at all."""
    try:
        return call(stock)
    except Exception:
        return None


@pytest.mark.parametrize(("task", "model_type"), ARCHITECTURES)
@torch.no_grad()
def test_forwards(stock, model_type):
    ours, shapes, compared = patch_model(copy.deepcopy(stock)), random.Random(model_type), []
    for _ in range(16):
        inputs = random_batch(stock, shapes, shapes.choice([None, "left", "right"]))
        real = inputs["attention_mask"].bool()
        if stock.config.is_encoder_decoder:
            inputs["decoder_input_ids"], real = tokens(stock, len(real), shapes.randint(1, 12)), ...

        def logits(model, inputs=inputs, real=real):
            return model(**inputs).logits[real]

        if (expected := if_stock_runs(logits, stock)) is not None:
            torch.testing.assert_close(logits(ours), expected, atol=1e-3, rtol=1e-3, equal_nan=True)
            compared.append(logits)
    if not compared:
        pytest.skip("stock takes none of these batches")
    first_call = compared[0](patch_model(copy.deepcopy(stock)))
    torch.testing.assert_close(compared[0](ours), first_call, atol=0, rtol=0, equal_nan=True)
    assert patch_report(ours).programs.served or model_type not in IN_CI, patch_report(ours)


@pytest.mark.parametrize(("task", "model_type"), ARCHITECTURES)
def test_generate_on_new_batches_and_then_in_a_chat(stock, task, model_type):
    ours, shapes = patch_model(copy.deepcopy(stock)), random.Random(model_type)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, **LOGITS}

    def compare(inputs, more=({}, {})):
        if (expected := if_stock_runs(lambda model: model.generate(**inputs, **more[1], **options), stock)) is None:
            return None
        found = ours.generate(**inputs, **more[0], **options)
        torch.testing.assert_close(*((x.sequences, x.logits) for x in (found, expected)), atol=1e-3, rtol=1e-3)
        return found, expected

    side = "right" if stock.config.is_encoder_decoder else "left"
    compared = []
    for turn in range(4):
        with torch.inference_mode(turn % 2 == 1):
            compared.append(compare(random_batch(stock, shapes, shapes.choice([None, side]))))
    if not any(compared):
        pytest.skip("stock generates from none of these batches")
    if "fp32" in expectations.expected(task, model_type)["replays"] and stock.device.type == "cpu":
        assert patch_report(ours).replays["generate"].replayed, patch_report(ours)

    text, kept = tokens(stock, 1, 0), ({}, {})
    for _ in range(1 if stock.config.is_encoder_decoder else 3):
        text = torch.cat([text, tokens(stock, 1, shapes.randint(2, 12))], 1)
        if (results := compare({"input_ids": text, "attention_mask": torch.ones_like(text)}, kept)) is None:
            return
        text = results[0].sequences
        kept = [{name: x[name] for name in x.keys() & {"cache", "past_key_values"}} for x in results]

    with without_garbage_collection():
        output = ours.generate(tokens(stock, 3, 11), **options)
        caches = [weakref.ref(output[name]) for name in kept[0] if not isinstance(output[name], tuple)]
        del output
        assert not any(cache() is not None for cache in caches)

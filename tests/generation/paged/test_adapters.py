"""Calls that name an adapter for each row, and LoRA's dropout. Each call must get what stock gives it alone."""

import copy
import gc
import pickle
import random
import weakref

import peft
import pytest
import torch
from paging import assert_as_stock_alone, at_once, pair, ragged, seeded

from calls import LOGITS, Listener
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.generation.paged.adapters import StepAdapters
from fastpatch.ops.linear import row_adapters

NAMES = ["__base__", "one", "two", "three"]


def wrapped(model, **options):
    """The adapters differ in rank, in scale and in the layers that have them."""
    torch.manual_seed(0)
    configs = [
        peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options)
        for rank, targets in [(4, "all-linear"), (20, ["q_proj", "v_proj", "up_proj"]), (3, "all-linear")]
    ]
    model = peft.get_peft_model(model, configs[0], NAMES[1])
    for name, config in zip(NAMES[2:], configs[1:], strict=True):
        model.add_adapter(name, config)
    return model.eval()


def adapted_pair(device, *, patches_first=False, **options):
    ours, stock = pair(device)
    ours = wrapped(ours, **options) if patches_first else patch_model(wrapped(unpatch_model(ours), **options))
    return ours, wrapped(stock, **options)


def test_a_batch_with_mixed_adapters_replays_on_one_graph(device, steps):
    ours, stock = adapted_pair(device)
    inputs = {name: x[[0, 0, 0, 1, 2, 0]] for name, x in ragged(ours, [66, 9, 30]).items()} | {"max_new_tokens": 6}
    for names in ["one", "two", "__base__", "three", "one", "two"], ["three"] * 6:
        found, expected = (model.generate(**inputs, adapter_names=names) for model in (ours, stock))
        assert torch.equal(found, expected) and patch_report(ours).replay_reason == "5 steps were replayed"
        logits = stock.generate(**inputs, adapter_names=names, **LOGITS).logits[-1]
        torch.testing.assert_close(steps.logits[-1], logits, atol=1e-4, rtol=1e-4)
    assert ours.get_base_model().generate.graphs.budget.recordings == 1
    assert steps.page_counts[0] == 3 + 4 + 2  # Only rows with the same prompt and adapter share a page.
    assert torch.equal(ours.generate(**inputs), stock.generate(**inputs))


@pytest.mark.parametrize("seed", range(2))
def test_no_call_gets_anothers_adapter_under_random_schedules(device, steps, monkeypatch, seed):
    ours, stock = adapted_pair(device, patches_first=bool(seed))
    rng, mixes = random.Random(seed), []
    choose = StepAdapters.choose
    monkeypatch.setattr(
        StepAdapters, "choose", lambda x, rows: mixes.append({r.adapter for r in rows}) or choose(x, rows)
    )

    def random_call():
        lengths = [rng.choice([4, 63]) for _ in range(rng.choice([1, 1, 1, 2]))]
        names = {"adapter_names": rng.choices(NAMES, k=len(lengths))} if rng.random() < 0.85 else {}
        extras = [{}, {}, {"streamer": Listener()}, {"no_repeat_ngram_size": 2}, {"num_beams": 2, "max_new_tokens": 3}]
        return ragged(ours, lengths) | {"max_new_tokens": rng.randint(2, 10)} | names | rng.choice(extras)

    for _ in range(2):
        calls = [random_call() for _ in range(8)]
        mixes.clear()
        assert_as_stock_alone(stock, calls, at_once(ours, calls, [rng.choice([0, 0, 0.02]) for _ in calls]))
    assert max(steps.rows) > 2 and max(map(len, mixes)) > 1


@pytest.mark.parametrize(
    ("wrapping", "call"), [({"modules_to_save": ["lm_head"]}, {}), ({"lora_bias": True}, {}), ({}, LOGITS)]
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
def test_what_pages_cannot_serve_runs_as_in_stock(device, steps, wrapping, call):
    ours, stock = adapted_pair(device, **wrapping)
    inputs = ragged(ours, [5, 7]) | {"max_new_tokens": 3} | call
    ours.generate(**inputs)  # Its graphs are for the active adapter, and must not serve the next call.
    found, expected = (model.generate(**inputs, adapter_names=["two", "__base__"]) for model in (ours, stock))
    assert torch.equal(getattr(found, "sequences", found), getattr(expected, "sequences", expected))
    assert patch_report(ours).replay_reason.startswith("its rows name their adapters")


def test_an_adapter_that_starts_at_some_tokens_keeps_its_offsets(device):
    ours, stock = adapted_pair(device, alora_invocation_tokens=[7, 8])
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 9]] * 2, device=device), "adapter_names": ["two"] * 2}
    heard = [], []
    for model, scores in zip((ours, stock), heard, strict=True):
        model.generate(**inputs, max_new_tokens=2, logits_processor=[lambda _, x, to=scores: to.append(x.clone()) or x])
    torch.testing.assert_close(*heard, atol=1e-4, rtol=1e-4)


def test_what_a_call_leaves_on_its_twin_reaches_the_model(device):
    """transformers notes on the model that it has installed the hooks which collect hidden states."""
    ours, stock = adapted_pair(device)
    inputs = ragged(ours, [5]) | {"max_new_tokens": 1, "adapter_names": ["two"], "output_hidden_states": True} | LOGITS
    for _ in range(2):
        found, expected = (model.generate(**inputs).hidden_states for model in (ours, stock))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_mistakes_raise_as_in_stock_and_leave_no_hook(device):
    ours, _ = adapted_pair(device)
    inputs = ragged(ours, [5, 7]) | {"max_new_tokens": 3}
    for names, message in (["one", "nobody"], "non-existing"), (["one"], "Length of"):
        with pytest.raises(ValueError, match=message):
            ours.generate(**inputs, adapter_names=names)
    assert not any(module._forward_pre_hooks for module in ours.modules())


def test_a_step_that_differs_from_pefts_is_refused(device, monkeypatch):
    ours, stock = adapted_pair(device)
    init = row_adapters.RowAdapter
    monkeypatch.setattr("fastpatch.generation.paged.adapters.RowAdapter", lambda *args: init(*args)._replace(scale=9.0))
    inputs = ragged(ours, [5]) | {"max_new_tokens": 3, "adapter_names": ["two"]}
    assert torch.equal(ours.generate(**inputs), stock.generate(**inputs)) and not patch_report(ours).replayed


def test_copies_serve_their_own_weights_and_the_model_is_freed_at_once(device):
    ours, stock = adapted_pair(device, patches_first=True)
    inputs = ragged(ours, [5]) | {"max_new_tokens": 3, "adapter_names": ["two"]}
    copied = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    weight = weakref.ref(ours.get_base_model().lm_head.weight)
    del ours
    gc.collect()
    assert weight() is None
    assert torch.equal(copied.generate(**inputs), stock.generate(**inputs)) and patch_report(copied).replayed
    assert "generate" not in vars(unpatch_model(copied))


def test_dropout_is_live_in_a_replayed_step_and_repeats_under_a_seed(device, steps):
    ours, stock = (model.train() for model in adapted_pair(device, lora_dropout=0.3))
    inputs = {name: x.repeat(128, 1) for name, x in ragged(ours, [1]).items()}
    inputs |= {"max_new_tokens": 3, "suppress_tokens": [x for x in range(ours.config.vocab_size) if x != 7]}
    seeded(ours, inputs), seeded(ours, inputs), ours.generate(**inputs)
    assert patch_report(ours).replay_reason == "2 steps were replayed"
    first, _, again, _, other, _ = steps.logits
    assert torch.equal(first, again) and not torch.equal(first, other) and len(first.unique(dim=0)) == 128

    # Stock gets the same keys for the prompt in all rows, as rows that share their pages have.
    torch.manual_seed(1)
    with torch.no_grad():
        cache = stock(inputs["input_ids"][:1]).past_key_values
        cache.batch_repeat_interleave(128)
        expected = stock(torch.full((128, 1), 7, device=device), past_key_values=cache).logits[:, 0]
    assert first.std(0).mean().item() == pytest.approx(expected.std(0).mean().item(), rel=0.2)

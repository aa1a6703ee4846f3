"""One call of several rows, on pages, against stock."""

import pytest
import torch
import transformers
from paging import pair, ragged, seeded

from calls import Listener
from fastpatch import patch_report
from fastpatch.compat import generation
from fastpatch.generation.paged import decoder, runner
from fastpatch.generation.paged.beams import BeamPages
from fastpatch.generation.paged.runner import STEPS_BEFORE_SHRINKING, StepRunner
from fastpatch.graphs.failures import NotNow
from support import assert_as_accurate

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
ENDS = {"eos_token_id": list(range(3, 64, 7)), "do_sample": True, "top_k": 0}


def assert_same_tokens(ours, stock, inputs, **options):
    found, expected = (seeded(model, inputs, **options) for model in (ours, stock))
    assert torch.equal(found, expected)
    return found


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((name, {}) for name in ("llama", "qwen3", "gpt_neox", "qwen3_moe", "opt", "gpt2", "olmo2")),
        ("mistral", {"sliding_window": 8}),
        ("gemma3_text", {"sliding_window": 20}),
        ("gemma2", {"sliding_window": 8}),
        ("gpt_oss", {"sliding_window": 8}),
    ],
)
def test_each_row_gets_stocks_logits_across_pages(device, steps, model_type, overrides):
    ours, stock = pair(device, model_type, **overrides)
    inputs = ragged(ours, [62, 1, 17])
    tokens, expected = seeded(ours, inputs, max_new_tokens=7), seeded(stock, inputs, max_new_tokens=7, **LOGITS)
    assert steps.lengths == [[62 + step, 1 + step, 17 + step] for step in range(6)]
    assert torch.equal(tokens, expected.sequences) and patch_report(ours).replayed
    torch.testing.assert_close(torch.stack(steps.logits), torch.stack(expected.logits[1:]), atol=1e-3, rtol=1e-3)
    assert not steps.live_pages


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [5, 40])
def test_half_types_meet_the_rule_for_closeness(device, steps, dtype, rows):
    ours, stock = pair(device, dtype=dtype)
    inputs = ragged(ours, [3 + 11 * row % 70 for row in range(rows)])
    text = ours.generate(**inputs, max_new_tokens=9)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        plain, exact = (stock.to(x)(text, **given).logits[:, -9:-1] for x in (dtype, torch.float64))
    assert_as_accurate(torch.stack(steps.logits, 1), plain, exact)


def test_a_row_that_has_stopped_costs_nothing_and_the_draws_stay_stocks(device, steps):
    ours, stock = pair(device)
    inputs, ends = ragged(ours, [70, 5, 64, 9, 30, 2, 66, 12]), list(range(3, 64, 20))
    for _ in range(2):
        del steps.lengths[:], steps.page_counts[:]
        text = assert_same_tokens(ours, stock, inputs, max_new_tokens=60, **ENDS | {"eos_token_id": ends})
        has_stopped = torch.isin(text[:, 70:], text.new_tensor(ends)).cumsum(1) > 0
        # The step after a row's end token has been queued before the host sees that.
        assert steps.rows[1:] == (~has_stopped).sum(0).tolist()[: len(steps.rows) - 1]
        assert steps.rows[-1] < steps.rows[0] and steps.page_counts[-1] < steps.page_counts[0]
    assert not steps.live_pages


def test_few_rows_move_to_a_smaller_step_at_the_same_point_in_each_call(device, steps):
    ours, stock = pair(device)

    class AllButOne(transformers.StoppingCriteria):
        def __call__(self, text, scores):
            return (torch.arange(len(text), device=text.device) != 3) & (text.shape[1] > 11)

    options = {"max_new_tokens": 45, "eos_token_id": 999, "stopping_criteria": [AllButOne()]}
    for _ in range(2):
        del steps.sizes[:]
        assert_same_tokens(ours, stock, ragged(ours, [4, 9, 2, 6, 7]), **options)
        assert [size.rows for size in steps.sizes] == [8] * (2 + STEPS_BEFORE_SHRINKING) + [2] * 10


def test_a_processor_of_the_users_sees_stocks_logits_for_stopped_rows_too(device, steps):
    ours, stock = pair(device)
    seen = {ours: [], stock: []}
    for model, scores in seen.items():
        note = lambda _, x, scores=scores: scores.append(x.clone()) or x  # noqa: E731
        seeded(model, ragged(ours, [5, 9, 3]), max_new_tokens=12, logits_processor=[note], **ENDS)
    torch.testing.assert_close(seen[ours], seen[stock], atol=1e-3, rtol=1e-3)
    assert set(steps.rows) == {3}


def test_equal_prompts_run_once_and_share_their_full_pages(device, steps, monkeypatch):
    ours, stock = pair(device)
    batches, prefill = [], generation.prefill
    monkeypatch.setattr(generation, "prefill", lambda *args: batches.append(len(args[1])) or prefill(*args))
    assert_same_tokens(ours, stock, ragged(ours, [130, 64]), max_new_tokens=5, do_sample=True, num_return_sequences=4)
    assert_same_tokens(ours, stock, ragged(ours, [130, 4]), max_new_tokens=5, num_beams=3)
    assert_same_tokens(ours, stock, ragged(ours, [130, 4]), max_new_tokens=5, num_beams=16)
    assert batches == [2, 2, 2]
    assert steps.page_counts == [2 + 1 + 8] * 4 + [2 + 32] * 4


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"eos_token_id": 5, "num_return_sequences": 2}])
def test_beams_keep_their_own_keys_across_pages(device, steps, monkeypatch, options):
    monkeypatch.setattr(decoder, "FEWEST_TOKENS_OF_BEAMS", 0)
    ours, stock = pair(device)
    assert_same_tokens(ours, stock, ragged(ours, [63, 64, 20]), max_new_tokens=70, num_beams=3, **options)
    assert set(steps.rows) == {9} and not steps.live_pages
    assert "eos_token_id" in options or steps.lengths[-1] == [131] * 3 + [132] * 3 + [88] * 3


@pytest.mark.parametrize("failing_step", [1, 6])
def test_beams_go_back_to_a_stock_cache_when_memory_is_short(device, steps, monkeypatch, failing_step):
    ours, stock = pair(device)
    reorder = BeamPages.reorder

    def reorder_for_a_while(*args):
        if len(steps.rows) == failing_step:
            raise torch.OutOfMemoryError
        reorder(*args)

    monkeypatch.setattr(decoder, "FEWEST_TOKENS_OF_BEAMS", 0)
    monkeypatch.setattr(BeamPages, "reorder", reorder_for_a_while)
    assert_same_tokens(ours, stock, ragged(ours, [60, 9]), max_new_tokens=12, num_beams=3)
    assert len(steps.rows) == failing_step


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("memory_is_short", [False, True])
def test_rows_go_back_to_a_stock_cache_if_no_step_is_to_be_had(device, steps, monkeypatch, model_type, memory_is_short):
    ours, stock = pair(device, model_type, **{"sliding_window": 8} if model_type == "mistral" else {})
    run, zeros = StepRunner.run, torch.zeros

    def failing_once(*args, **kwargs):
        monkeypatch.setattr(torch, "zeros", zeros)
        raise torch.OutOfMemoryError

    def run_for_a_while(*args):
        if len(steps.rows) < 9:
            return run(*args)
        monkeypatch.setattr(torch, "zeros", failing_once if memory_is_short else zeros)
        raise NotNow("no")

    monkeypatch.setattr(StepRunner, "run", run_for_a_while)
    assert_same_tokens(ours, stock, ragged(ours, [60, 3, 20, 41, 7, 7]), max_new_tokens=30, **ENDS)
    assert len(steps.rows) == 9 and steps.rows[-1] < 6 and not steps.live_pages


def test_rows_outgrow_a_capacity_and_then_the_models_positions(device, steps, monkeypatch):
    monkeypatch.setattr(runner, "_SMALLEST_CAPACITY", 16)
    ours, stock = pair(device, max_position_embeddings=24)
    assert_same_tokens(ours, stock, ragged(ours, [12, 3]), max_new_tokens=20)
    assert [size.capacity for size in steps.sizes] == [16] * 4 + [24] * 8


def test_positions_of_the_callers_are_kept(device, steps):
    ours, stock = pair(device, "gpt2")
    inputs = ragged(ours, [6, 2])
    positions = torch.arange(6, device=device) * torch.tensor([[3], [1]], device=device)
    assert_same_tokens(ours, stock, inputs | {"position_ids": positions}, max_new_tokens=8)
    assert len(steps.rows) == 7


@pytest.mark.parametrize("case", ["right padding", "a hole", "a returned cache", "dropout", "a hook"])
def test_what_pages_cannot_serve_gives_stocks_tokens_without_them(device, steps, case):
    ours, stock = pair(device, attention_dropout=0.5)
    inputs, options = ragged(ours, [6, 6, 6]), {"max_new_tokens": 6, "do_sample": True, "num_return_sequences": 2}
    inputs["attention_mask"][1, -1 if case == "right padding" else 2] = case not in ("right padding", "a hole")
    rows = []
    for model in (ours, stock) if case == "a hook" else ():
        model.model.norm.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    options["return_dict_in_generate"] = case == "a returned cache"
    found, expected = (seeded(model.train(case == "dropout"), inputs, **options) for model in (ours, stock))
    assert torch.equal(*(getattr(x, "sequences", x) for x in (found, expected)))
    assert not steps.rows and set(rows) <= {6}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama4_text", {"attention_chunk_size": 16, "floor_scale": 4096}),
        ("deepseek_v3", {}),
        ("bloom", {}),
        ("phi3", {}),
        ("falcon", {"alibi": True}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_models_that_may_not_suit_pages_still_replay_with_stocks_tokens(device, model_type, overrides):
    ours, stock = pair(device, model_type, **overrides)
    for seed in range(2):
        assert_same_tokens(ours, stock, ragged(ours, [30, 3, 14], seed), max_new_tokens=12)
        assert patch_report(ours).replayed


def test_a_callback_that_changes_the_model_is_obeyed_from_the_next_step(device, steps):
    ours, stock = pair(device)

    def changing(model):
        def change(text, scores):
            model.model.layers[0].self_attn.scaling = 2.0 if text.shape[1] > 12 else 0.1
            return scores

        return [change]

    found, expected = (
        seeded(model, ragged(ours, [9, 4]), max_new_tokens=9, logits_processor=changing(model))
        for model in (ours, stock)
    )
    assert torch.equal(found, expected) and len(steps.rows) == 8


@pytest.mark.parametrize("change", [lambda x: setattr(x, "scaling", 2.0), lambda x: x.o_proj.weight.mul_(-3)])
def test_a_step_that_ran_ahead_is_run_again_if_a_streamer_changes_the_model(device, steps, change):
    ours, stock = pair(device)

    class Meddler(Listener):
        def __init__(self, model):
            super().__init__()
            self.attention = model.model.layers[0].self_attn

        def put(self, tokens):
            super().put(tokens)
            if len(self.heard) == 5:
                change(self.attention)

    found, expected = (seeded(x, ragged(x, [61, 4]), max_new_tokens=9, streamer=Meddler(x)) for x in (ours, stock))
    assert torch.equal(found, expected)
    assert [first for first, _ in steps.lengths] == [61, 62, 63, 64, 64, 65, 66, 67, 68]

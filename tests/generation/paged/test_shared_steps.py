"""generate calls from several threads, which share their steps. Each must get what stock gives it alone."""

import contextlib
import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from paging import PATIENCE, assert_as_stock_alone, at_once, pair, ragged, seeded

from calls import LOGITS, FailingListener, Listener, assert_same_caches
from fastpatch import patch_report
from fastpatch.generation.paged import scheduler, worker
from fastpatch.generation.paged.requests import Request
from fastpatch.generation.paged.rows import Row
from fastpatch.generation.paged.worker import Worker
from fastpatch.graphs import memory

ENDS = list(range(3, 64, 17))


class Gate(Listener):
    """A streamer that stops its own call at the first new token, until it is opened."""

    def __init__(self):
        super().__init__()
        self.is_reached, self.is_open = threading.Event(), threading.Event()

    def put(self, tokens):
        super().put(tokens)
        if len(self.heard) == 2:
            self.is_reached.set()
            assert self.is_open.wait(PATIENCE)


@contextlib.contextmanager
def company(ours, stock):
    """Another call is under way in the block. It is slow, and must end with stock's tokens all the same."""
    inputs, gate = ragged(ours, [5], seed=99), Gate()
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(ours.generate, **inputs, max_new_tokens=4, streamer=gate)
        assert gate.is_reached.wait(PATIENCE)
        try:
            yield
        finally:
            gate.is_open.set()
    assert torch.equal(slow.result(), stock.generate(**inputs, max_new_tokens=4))


@pytest.fixture
def held_rounds(monkeypatch):
    """Gives a function that has the worker wait until so many requests have come."""
    wanted, run_round = [0], Worker.run_round

    def run_when_all_have_come(worker, rides):
        if len(worker.waiting) >= wanted[0] or rides:
            wanted[0] = 0
            return run_round(worker, rides)
        time.sleep(0.002)

    monkeypatch.setattr(Worker, "run_round", run_when_all_have_come)
    return lambda count: wanted.__setitem__(0, count)


def test_plain_calls_run_their_prompts_and_their_steps_together(device, steps, held_rounds):
    ours, stock = pair(device)
    calls = [
        ragged(ours, [length], length) | {"max_new_tokens": new} for length, new in [(3, 9), (62, 5), (20, 1), (8, 7)]
    ]
    with company(ours, stock):
        held_rounds(4)
        results = at_once(ours, calls)
        assert steps.rows == [4, 3, 3, 3, 3, 2, 2, 1, 1]
    assert_as_stock_alone(stock, calls, results)
    assert patch_report(ours).replays["generate"].replayed == 4 and not steps.live_pages


def test_penalties_and_minimum_lengths_are_each_requests_own(device, steps, held_rounds):
    ours, stock = pair(device)
    options = [{"repetition_penalty": 1.5}] * 2 + [{"repetition_penalty": 3.0, "do_sample": True, "top_k": 1}]
    options += [{"min_new_tokens": 6, "eos_token_id": list(range(3, 50))}, {"suppress_tokens": list(range(40))}, {}]
    calls = [ragged(ours, [5 + 9 * seed], seed) | {"max_new_tokens": 12} | own for seed, own in enumerate(options)]
    with company(ours, stock):
        held_rounds(len(calls))
        results = at_once(ours, calls)
    assert steps.rows[0] == len(calls)
    assert_as_stock_alone(stock, calls, results)


def test_a_call_waits_for_those_that_are_still_being_prepared(device, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "_LONGEST_WAIT_FOR_ARRIVALS", PATIENCE)
    ours, stock = pair(device)
    have_arrived = threading.Barrier(3, timeout=PATIENCE)

    class Late(Listener):
        def put(self, tokens):
            if not self.heard:  # generate streams the prompt as it prepares the call.
                time.sleep(0.1 * have_arrived.wait())
            super().put(tokens)

    calls = [ragged(ours, [4 + seed], seed) | {"max_new_tokens": 5, "streamer": Late()} for seed in range(3)]
    assert_as_stock_alone(stock, calls, at_once(ours, calls))
    assert steps.rows == [3] * 5 and not ours.generate.graphs.arrivals


def test_many_streams_get_all_their_tokens_in_bursts(device, monkeypatch, held_rounds):
    monkeypatch.setattr(worker, "_MOST_STREAMS_WOKEN", 1)
    ours, stock = pair(device)
    send, bursts = Request._send, []
    monkeypatch.setattr(Request, "_send", lambda request: bursts.append(len(request._unsent)) or send(request))
    calls = [ragged(ours, [4 + seed], seed) | {"max_new_tokens": 9, "streamer": Listener()} for seed in range(3)]
    with company(ours, stock):
        held_rounds(3)
        results = at_once(ours, calls)
    assert bursts == [1] * 3 + [3] * 6 + [2] * 3
    assert_as_stock_alone(stock, calls, results)


def random_call(model, rng):
    """Sampling from the one best token takes the sampler's path, and gives the same tokens under any schedule."""
    lengths = [rng.choice([1, 4, 30, 63, 64, 70]) for _ in range(rng.choice([1, 1, 1, 3]))]
    extras = [
        {},
        {"streamer": Listener()},
        {"do_sample": True, "top_k": 1, "temperature": rng.choice([0.5, 0.9])},
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"logits_processor": [lambda _, scores: scores.roll(1, -1)]},
        {"num_beams": 2},
    ]
    options = {"max_new_tokens": rng.randint(1, 24), "eos_token_id": rng.choice([None, ENDS])}
    return ragged(model, lengths, rng.randrange(1000)) | options | rng.choice(extras)


@pytest.mark.parametrize("seed", range(4))
def test_no_call_gets_anothers_tokens_under_random_schedules(device, steps, seed):
    ours, stock = pair(device, *["llama", "qwen3_moe", "gpt2", "mistral"][seed:][:1])
    rng = random.Random(seed)
    for _ in range(3):
        calls = [random_call(ours, rng) for _ in range(10)]
        failing = [ragged(ours, [9]) | {"max_new_tokens": 30, "streamer": FailingListener(KeyError("mine"))}]
        failing += [failing[0] | {"streamer": FailingListener(KeyError("mine")), "no_repeat_ngram_size": 2}]
        *results, first, second = at_once(ours, calls + failing, [rng.choice([0, 0, 0.02, 0.1]) for _ in range(12)])
        assert isinstance(first, KeyError) and isinstance(second, KeyError)
        assert_as_stock_alone(stock, calls, results)
    assert max(steps.rows) > 3


def test_a_lone_call_joins_in_when_another_comes(device, steps):
    ours, stock = pair(device)
    inputs, gate, other = ragged(ours, [60]), Gate(), ragged(ours, [7], seed=1)
    with ThreadPoolExecutor(1) as thread:

        def bring_company(text, scores):
            if text.shape[1] == 66:
                assert not steps.rows
                thread.submit(ours.generate, **other, max_new_tokens=2, streamer=gate)
                assert gate.is_reached.wait(PATIENCE)
            return scores

        found = ours.generate(**inputs, max_new_tokens=14, logits_processor=[bring_company])
        gate.is_open.set()
    assert torch.equal(found, stock.generate(**inputs, max_new_tokens=14))
    assert [length for lengths in steps.lengths for length in lengths if length > 60] == list(range(66, 73))


def test_the_only_call_that_samples_draws_stocks_tokens(device, steps):
    ours, stock = pair(device)
    options = {"max_new_tokens": 20, "do_sample": True, "temperature": 0.8, "top_p": 0.9, "eos_token_id": ENDS}
    with company(ours, stock):
        found = [seeded(ours, ragged(ours, [11]), **options), torch.rand(3, device=device)]
    expected = [seeded(stock, ragged(ours, [11]), **options), torch.rand(3, device=device)]
    assert all(map(torch.equal, found, expected)) and steps.rows


def test_a_row_of_nan_fails_only_its_own_call(device, held_rounds):
    ours, stock = pair(device, tie_word_embeddings=False)
    for model in ours, stock:
        model.get_input_embeddings().weight.data[61] = float("nan")
    calls = [
        ragged(ours, [length], length) | {"max_new_tokens": 4, "do_sample": True, "top_k": 1} for length in (9, 5, 7)
    ]
    calls[1]["input_ids"][0, 2] = 61
    with company(ours, stock):
        held_rounds(3)
        first, broken, last = at_once(ours, calls)
    assert isinstance(broken, RuntimeError) and "NaN" in str(broken)
    assert_as_stock_alone(stock, calls[::2], [first, last])


def test_a_cancelled_call_gives_up_its_row(device, steps):
    ours, stock = pair(device)
    with company(ours, stock):
        with pytest.raises(KeyboardInterrupt):
            ours.generate(**ragged(ours, [4]), max_new_tokens=240, streamer=FailingListener(KeyboardInterrupt()))
        calls = [ragged(ours, [6]) | {"max_new_tokens": 5}]
        assert_as_stock_alone(stock, calls, at_once(ours, calls))
        assert steps.rows[-1] == 1 and len(steps.rows) < 200


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}], ids=["requests", "rides"])
def test_when_memory_is_short_calls_wait_for_each_other(device, steps, monkeypatch, options):
    ours, stock = pair(device)
    add_page, refusals = Row.add_page, []

    def add_one_of_few(row, *args):
        if row.length > 20 and steps.live_pages >= 5:  # The made-up rows of the checks are shorter.
            refusals.append(row.length)
            raise torch.OutOfMemoryError
        add_page(row, *args)

    monkeypatch.setattr(Row, "add_page", add_one_of_few)
    calls = [ragged(ours, [50 + 2 * seed], seed) | {"max_new_tokens": 20} | options for seed in range(7)]
    with company(ours, stock):
        results = at_once(ours, calls)
    assert refusals
    assert_as_stock_alone(stock, calls, results)


def test_in_company_pages_leave_some_memory_free(device, steps, monkeypatch, held_rounds):
    ours, stock = pair(device)
    page_bytes = []
    monkeypatch.setattr(
        memory, "room", lambda _, wanted, __: page_bytes.append(wanted) or wanted * (steps.live_pages < 4)
    )
    calls = [ragged(ours, [60], seed) | {"max_new_tokens": 12} for seed in range(3)]
    with company(ours, stock):
        held_rounds(3)
        results = at_once(ours, calls)
    assert page_bytes and max(steps.page_counts) == 4
    assert_as_stock_alone(stock, calls, results)


def test_a_request_that_outgrows_the_models_positions_goes_on_alone(device, steps):
    ours, stock = pair(device, max_position_embeddings=16)
    calls = [ragged(ours, [10]) | {"max_new_tokens": 14, "streamer": Listener()}]
    with company(ours, stock):
        results = at_once(ours, calls)
        assert steps.lengths == [[length] for length in range(10, 16)]
    assert_as_stock_alone(stock, calls, results)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mamba2", "bloom"])
def test_calls_of_a_model_that_pages_do_not_serve_run_apart(device, steps, model_type):
    ours, stock = pair(device, model_type)
    calls = [ragged(ours, [4 + seed], seed) | {"max_new_tokens": 6} for seed in range(4)]
    with company(ours, stock):
        results = at_once(ours, calls)
    assert_as_stock_alone(stock, calls, results)
    assert not steps.rows


def test_in_deterministic_mode_no_steps_are_shared(device, steps, monkeypatch):
    ours, stock = pair(device)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    calls = [ragged(ours, [4, 6], seed) | {"max_new_tokens": 6} for seed in range(3)]
    assert_as_stock_alone(stock, calls, at_once(ours, calls))
    assert steps.rows == [2] * 15


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)],
)
def test_the_worker_computes_as_its_callers_would(device, steps, context):
    ours, stock = pair(device, dtype=torch.bfloat16)
    inputs, gate = ragged(ours, [9]), Gate()

    def call(model, **options):
        with context():
            return model.generate(**inputs, max_new_tokens=4, **options)

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(call, ours, streamer=gate)
        assert gate.is_reached.wait(PATIENCE)
        found = call(ours)
        gate.is_open.set()
    with context():
        expected = stock.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    assert found.shape == slow.result().shape == (1, 13) and steps.rows[:3] == [1] * 3
    if torch.equal(found[:, :10], expected.sequences[:, :10]):
        torch.testing.assert_close(steps.logits[0].float(), expected.logits[1], atol=0.1, rtol=0.05)


def test_the_worker_ends_with_the_calls_and_keeps_no_model(device):
    ours, stock = pair(device)
    with company(ours, stock):
        ours.generate(**ragged(ours, [4]), max_new_tokens=4, streamer=transformers.TextIteratorStreamer(Words()))
    for thread in (x for x in threading.enumerate() if x.name.startswith("fastpatch")):
        thread.join(PATIENCE)
        assert not thread.is_alive()
    model = weakref.ref(ours)
    del ours
    gc.collect()
    assert model() is None


class Words:
    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))


def test_calls_run_apart_if_no_thread_can_be_started(device, steps, monkeypatch):
    ours, stock = pair(device)
    calls = [ragged(ours, [5]) | {"max_new_tokens": 6}, ragged(ours, [5, 2]) | {"max_new_tokens": 6}]
    with company(ours, stock), monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
        results = [ours.generate(**options) for options in calls]
        assert not steps.rows
    assert_as_stock_alone(stock, calls, results)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("padding", [0, 2])
def test_a_call_that_returns_its_cache_shares_its_steps_unless_it_has_padding(device, steps, model_type, padding):
    ours, stock = pair(device, model_type, **{"sliding_window": 8} if model_type == "mistral" else {})
    options = {name: x[1:] for name, x in ragged(ours, [62, 62 - padding]).items()} | LOGITS
    expected = stock.generate(**options, max_new_tokens=9)
    options |= {"max_new_tokens": 9, "eos_token_id": int(expected.sequences[0, -3])}
    with company(ours, stock):
        found = ours.generate(**options)
        assert bool(steps.rows) == (not padding)
    expected = stock.generate(**options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert_same_caches(found, expected)

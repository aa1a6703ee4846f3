"""A long-lived process: threads, streams, bad moments and memory."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from calls import Listener, assert_same, generate, pair, prompts, recorded_steps
from fastpatch import patch_model, patch_report
from fastpatch.compat import generation
from fastpatch.generation.step import Step
from fastpatch.graphs import pool, recording
from fastpatch.graphs.capture import for_any_call

MB = 2**20


@pytest.mark.parametrize("model_count", [1, 2])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_threads_each_replay_from_a_cold_start(device, model_count, options):
    models, together = [pair(device) for _ in range(model_count)], threading.Barrier(4, timeout=120)
    in_step = [lambda _, scores: (together.wait(), scores)[1]]  # so that no thread can take another's graph

    def call(model, cut, **more):
        return model.generate(**prompts(model, cut=cut), max_new_tokens=8, min_new_tokens=8, **options, **more)

    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(lambda cut: call(models[cut % model_count][0], cut, logits_processor=in_step), range(4))
        )
    torch.testing.assert_close(results, [call(models[0][1], cut) for cut in range(4)])
    assert [patch_report(ours).replays["generate"].replayed for ours, _ in models] == [4 // model_count] * model_count


@pytest.mark.gpu
def test_threads_that_sample_while_others_record():
    ours = pair("cuda", dtype=torch.bfloat16)[0]

    def work(rows):
        return [
            ours.generate(**prompts(ours, rows + 4 * turn), max_new_tokens=30, min_new_tokens=30, do_sample=True)
            for turn in range(3)
        ]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(2, 6)))
    assert patch_report(ours).replays["generate"].replayed == 12


@pytest.mark.gpu
def test_calls_on_side_streams_replay_the_same_graph():
    ours, stock = pair("cuda")
    torch.cuda.synchronize()
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert_same(ours, stock, do_sample=True)
    assert len(recorded_steps(ours)) == 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    assert_same(*pair("cuda:1"), do_sample=True)


def test_the_report_counts_calls_by_reason(device):
    ours = pair(device)[0]
    generate(ours), generate(ours, use_cache=False), generate(ours, use_cache=False), generate(ours)
    report = patch_report(ours)
    calls = report.replays["generate"]
    assert (report.replayed, calls.replayed, calls.unreplayed) == (True, 2, {"it keeps no cache": 2})
    assert "2 of 4 calls replayed" in str(report) and "2 did not: it keeps no cache" in str(report)


def test_nan_in_the_first_call_does_not_keep_replay_off(device):
    ours, stock = pair(device)
    weight = ours.model.norm.weight.data
    original = weight.clone()
    weight.fill_(torch.nan)
    generate(ours, new=4)
    assert "NaN" in patch_report(ours).replay_reason
    weight.copy_(original)
    assert_same(ours, stock)


def test_a_capture_that_runs_out_of_memory_is_tried_again_later(device, monkeypatch):
    ours, stock = pair(device)
    real = recording.record

    def failing(function):
        function()
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(recording, "record", lambda function, *rest: real(lambda: failing(function), *rest))
        assert_same(ours, stock, replayed=False, do_sample=True, new=4)
    assert "no memory" in patch_report(ours).replay_reason
    assert_same(ours, stock)


def test_a_failed_check_frees_its_static_cache_at_once(device, monkeypatch):
    (ours, stock), storages = pair(device), []

    def failing(step, *_):
        storages.append(weakref.ref(step._cache.position.untyped_storage()))
        with for_any_call(step._cache.position.device):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Step, "verify", failing)
    gc.disable()
    try:
        assert_same(ours, stock, replayed=False, new=3)
        assert [storage() for storage in storages] == [None]
    finally:
        gc.enable()


def test_idle_graphs_make_way_for_a_prompt_that_runs_out_of_memory(device, monkeypatch):
    (ours, stock), real = pair(device), torch.nn.functional.embedding
    generate(ours, rows=3)
    failures = [torch.OutOfMemoryError]

    def embedding(*args, **kwargs):
        if failures:
            raise failures.pop()
        return real(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "embedding", embedding)
    listeners = Listener(), Listener()
    for model, listener in zip((ours, stock), listeners, strict=True):
        generate(model, do_sample=True, streamer=listener)
    assert listeners[0].heard == listeners[1].heard and patch_report(ours).replayed
    assert not failures and len(recorded_steps(ours)) == 1  # the graph for three rows has gone


def test_prompt_tuning_records_once(device):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()

    ours, stock = map(tuned, pair(device))
    for cut in range(4):
        assert_same(ours, stock, cut=cut)
    assert patch_report(ours).replay_reason == "9 steps were replayed"


@pytest.mark.parametrize("name", ["_prefill", "_get_candidate_generator"])
def test_without_an_internal_of_transformers_replay_stands_down(device, name, monkeypatch):
    ours, stock = pair(device)
    real = getattr(transformers.GenerationMixin, name)
    monkeypatch.setattr(transformers.GenerationMixin, name, lambda *args, **kwargs: real(*args, **kwargs))
    monkeypatch.setattr(generation, "missing_internal", generation.missing_internal.__wrapped__)
    assert_same(ours, stock, replayed=False)
    assert f"this transformers has no GenerationMixin.{name}" in patch_report(ours).replay_reason


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["moved", "deleted"])
def test_moving_or_deleting_the_model_frees_everything(how):
    generate(pair("cuda")[0], num_beams=2)  # cuBLAS's workspaces stay
    before, ours = allocated(), pair("cuda")[0]
    generate(ours, num_beams=2)
    assert patch_report(ours).replayed
    ours = ours.to("cpu") if how == "moved" else None
    assert (torch.cuda.memory_allocated() if ours else allocated()) <= before + 2**16


@pytest.mark.gpu
def test_reserved_memory_stays_flat_over_varied_calls_and_new_weights():
    ours, peaks = pair("cuda", dtype=torch.bfloat16, num_hidden_layers=1)[0], []
    for turn in range(1000):
        if turn % 25 == 0:
            ours.lm_head.weight.data = ours.lm_head.weight.data.clone()
        rows, new, cut = (int(torch.randint(*ends, ())) for ends in [(2, 4), (4, 8), (0, 9)])
        ours.generate(**prompts(ours, rows, cut), max_new_tokens=new, eos_token_id=None)
        peaks.append(torch.cuda.memory_reserved())
    assert max(peaks[500:]) <= max(peaks[:100]) + 4 * MB and patch_report(ours).replays["generate"].replayed == 1000


@contextlib.contextmanager
def memory_cap(spare):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def with_a_large_cache():
    """16 KB a token."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 16, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, head_dim=64, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [550, 800, 1060, 2000])
def test_a_call_that_fits_under_stock_fits_patched(spare):
    model, text = with_a_large_cache(), torch.randint(256, (32, 500), device="cuda")
    options = {"max_new_tokens": 20, "return_dict_in_generate": True}
    generate(pair("cuda", dtype=torch.bfloat16)[0])
    pool.evict(text.device)
    with memory_cap(spare * MB):
        model.generate(text, **options)
        assert patch_model(model).generate(text, **options).sequences.shape == (32, 520)
    assert patch_report(model).replayed or spare < 2000


@pytest.mark.gpu
def test_many_small_batches_then_a_large_one_under_a_cap():
    model, text = with_a_large_cache(), torch.randint(256, (128, 500), device="cuda")
    generate(pair("cuda", dtype=torch.bfloat16)[0])
    with memory_cap(1300 * MB):
        model.generate(text, max_new_tokens=3)
        patch_model(model)
        for rows in range(1, 9):
            model.generate(text[:rows, :20], max_new_tokens=5)
        assert patch_report(model).replays["generate"].replayed == 8
        assert model.generate(text, max_new_tokens=3).shape == (128, 503)


def test_graphs_that_never_pay_off_stop_being_recorded(device, monkeypatch):
    monkeypatch.setattr(pool.Allowance.__init__, "__defaults__", (2.5,))
    ours, stock = pair(device)
    for rows in (2, 3, 4):
        assert_same(ours, stock, replayed=rows < 4, rows=rows, new=5)
    assert "cost more time than they saved" in patch_report(ours).replay_reason
    assert_same(ours, stock, new=40)
    assert_same(ours, stock, rows=4)

"""A long-lived process: threads, streams, bad moments and memory."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import steps
from calls import FailingListener, Listener, assert_same, generate, pair, prompts, recorded_steps
from fastpatch import patch_model, patch_report
from fastpatch.compat import generation
from fastpatch.generation.step import Step
from fastpatch.graphs import memory, recording
from fastpatch.graphs.capture import capture_context
from fastpatch.ops.core.garbage import without_garbage_collection
from pass_cases import TRAINING_WARM_UP, WARM_UP
from support import tiny, word_tokenizer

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

    def failing(step, *_, **__):
        step.has_begun_recording = True
        storages.append(weakref.ref(step._cache.position.untyped_storage()))
        with capture_context(step._cache.position.device):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Step, "verify", failing)
    with without_garbage_collection():
        assert_same(ours, stock, replayed=False, new=3)
        assert [storage() for storage in storages] == [None]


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
    assert torch.cuda.memory_allocated() <= before + 2**16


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
@pytest.mark.parametrize("spare", [420, 480, 550, 800, 1060, 2000])
def test_a_call_that_fits_under_stock_fits_patched(spare):
    model, text = with_a_large_cache(), torch.randint(256, (32, 500), device="cuda")
    options = {"max_new_tokens": 20, "return_dict_in_generate": True}
    generate(pair("cuda", dtype=torch.bfloat16)[0])
    memory.evict(text.device)
    with memory_cap(spare * MB):
        try:
            model.generate(text, **options)
        except torch.OutOfMemoryError:
            assert spare == 420
            pytest.skip("with this transformers, stock itself needs more")
        patch_model(model)
        for _ in range(4):
            assert model.generate(text, **options).sequences.shape == (32, 520)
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


def test_graphs_that_never_pay_off_stop_being_recorded(device):
    ours, stock = pair(device)
    assert_same(ours, stock, new=5)
    ours.generate.graphs.budget.spent += 60.1
    assert_same(ours, stock, replayed=False, rows=4, new=5)
    assert "cost more time than they saved" in patch_report(ours).replay_reason
    for _ in range(4):
        assert_same(ours, stock, new=40)
    assert_same(ours, stock, rows=4)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_del_frees_a_model_without_a_garbage_collection(device, model_type):
    ours = pair(device, model_type)[0]
    for _ in range(4):
        generate(ours, new=40)
    for _ in range(TRAINING_WARM_UP + 1):
        steps.step(ours.train())
    assert all(replay.replayed for replay in patch_report(ours).replays.values())
    storages = [weakref.ref(x.untyped_storage()) for x in ours.parameters()]
    with without_garbage_collection():
        del ours
        assert not any(storage() for storage in storages)


@pytest.mark.parametrize("model_type", ["llama", "t5", "gpt2", "qwen3", "gemma3_text", "mixtral", "bart"])
def test_probes_leave_nothing_that_keeps_a_model(model_type):
    with without_garbage_collection():
        storages = [weakref.ref(x.untyped_storage()) for x in patch_model(tiny(model_type, "cpu")).parameters()]
        assert not any(storage() for storage in storages)


def test_generate_outlives_the_last_reference_to_its_model(device):
    stock = pair(device)[1]
    options = {**prompts(stock), "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert torch.equal(pair(device)[0].generate(**options), stock.generate(**options))


def test_a_streamer_that_raises_leaves_a_given_cache_as_stock_does(device):
    lengths = []
    for model in pair(device):
        cache = transformers.DynamicCache(config=model.config)
        with pytest.raises(KeyError):
            generate(model, new=12, past_key_values=cache, streamer=FailingListener(KeyError))
        lengths.append(cache.get_seq_length())
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize("has_a_subclass", [False, True])
def test_stop_strings_in_a_config_that_is_passed_by_position(device, has_a_subclass):
    class Never(transformers.StopStringCriteria):
        def __call__(self, tokens, *_, **__):
            return torch.zeros_like(tokens[:, 0], dtype=torch.bool)

    (ours, stock), tokenizer = pair(device), word_tokenizer()
    tokenizer.add_tokens(["abcdef"])  # stop strings find each token's text by decoding it after this one
    tokens = prompts(stock)["input_ids"][:1]
    stop = f"w{stock.generate(tokens, max_new_tokens=6, do_sample=False)[0, -1]}"
    config = transformers.GenerationConfig(max_new_tokens=12, stop_strings=[stop], pad_token_id=0)
    criteria = transformers.StoppingCriteriaList([Never(tokenizer, "w9")] * has_a_subclass)
    results = [x.generate(tokens, config, stopping_criteria=criteria, tokenizer=tokenizer) for x in (ours, stock)]
    assert torch.equal(*results) and results[0].shape[1] <= tokens.shape[1] + 6 and patch_report(ours).replayed


@torch.no_grad()
def test_the_report_counts_a_decode_loop_of_the_users_own(device):
    ours = pair(device)[0]
    cache, tokens = transformers.DynamicCache(config=ours.config), prompts(ours)["input_ids"]
    for _ in range(4):
        tokens = ours(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)
    counted = patch_report(ours).replays["forward"].unreplayed
    assert sum(counted.values()) == 4 and counted["it continues a cache, as a decode loop of your own does"] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("use", ["forward", "generate"])
def test_experts_in_fp16_are_never_copied_for_each_token(use):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "num_experts_per_tok": 4}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=1, vocab_size=256, num_attention_heads=8)
    model = patch_model(transformers.Qwen3MoeForCausalLM(config).to("cuda", torch.float16).eval())
    tokens = torch.randint(256, (64, 8), device="cuda")
    model.generate(tokens[:2], max_new_tokens=4, eos_token_id=None)
    before = torch.cuda.memory_reserved()
    with torch.no_grad():
        for _ in range(WARM_UP + 2 if use == "forward" else 0):
            model(tokens)
    if use == "generate":
        model.generate(tokens, max_new_tokens=6, eos_token_id=None)
        assert patch_report(model).replayed
    assert torch.cuda.memory_reserved() - before < 600 * MB


@pytest.mark.gpu
def test_another_allocator_is_named_as_the_reason():
    script = (
        "from calls import *; ours, stock = pair('cuda'); assert_same(ours, stock, replayed=False);"
        "assert 'cudaMallocAsync' in patch_report(ours).replay_reason"
    )
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)

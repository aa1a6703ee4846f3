"""Our loops against stock, in the ways that `generate` is called."""

import math
import threading

import pytest
import torch
import transformers

from calls import FailingListener, Listener, families, pair, prompts
from fastpatch.compat import processors
from fastpatch.ops.sampling import sample
from outcomes import EVERYTHING, SAMPLING, assert_equal, assert_like_stock, outcome
from support import FLOATS, launched_kernels

BEAMS = {"num_beams": 3}
choices = pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampling"])
modes = pytest.mark.parametrize("options", [{}, SAMPLING, BEAMS], ids=["greedy", "sampling", "beams"])
PROCESSORS = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words_ids": [[9], [10, 11]]}


@pytest.mark.parametrize("model_type", ["llama", "t5", "gpt2"])
def test_each_change_of_settings_gives_stocks_text(device, model_type):
    ours, stock = pair(device, model_type)
    for options in [{}, SAMPLING, SAMPLING | {"temperature": 5.0}, {"do_sample": True, "min_p": 0.1}, {"cut": 3}]:
        assert_like_stock(ours, stock, **options)


@families
@choices
def test_rows_that_end_at_any_step(device, model_type, options):
    ours, stock = pair(device, model_type)
    text = outcome(stock, **options)["sequences"]
    for first, second in [(-10, -10), (-10, -4), (-9, -8), (-8, -8), (-3, -6), (-2, -2), (-1, -5)]:
        ending = {"eos_token_id": [text[0, first].item(), text[1, second].item()], "pad_token_id": 3, **options}
        assert_like_stock(ours, stock, **ending)
    assert_like_stock(ours, stock, new=10**9, **ending)


def test_beams_allocate_nothing_by_the_largest_length(device):
    ours, stock = pair(device)
    options = BEAMS | {"eos_token_id": list(range(5, 90)), "early_stopping": True}
    assert_equal(outcome(ours, new=10**9, **options), outcome(stock, new=100, **options))


def test_beams_that_are_allowed_few_tokens(device):
    """Most candidates then tie at -inf, and none of them may win."""
    endings = [[20, 21, 9], [20, 22, 23, 9], [24, 9]]

    def allowed(_, text):
        new = text[16:].tolist()
        return [ending[len(new)] for ending in endings if ending[:-1][: len(new)] == new] or [9]

    options = {"prefix_allowed_tokens_fn": allowed, "eos_token_id": 9, "pad_token_id": 3, "num_return_sequences": 3}
    found = assert_like_stock(*pair(device), num_beams=4, length_penalty=0.0, **options)["sequences"]
    assert sorted(found[:3, 16:].tolist()) == [[20, 21, 9, 3], [20, 22, 23, 9], [24, 9, 3, 3]]


@modes
@pytest.mark.parametrize("kind", ["ids", "flags", "tensor"])
def test_long_lists_of_allowed_tokens(device, options, kind, monkeypatch):
    (ours, stock), converted, real = pair(device), [], processors._as_index
    monkeypatch.setattr(processors, "_as_index", lambda x: converted.append(real(x) is not x) or real(x))

    def allowed(row, text):
        flags = [(token + row + len(text)) % 4 > 0 for token in range(stock.config.vocab_size)]
        ids = [token for token, flag in enumerate(flags) if flag]
        return {"ids": ids, "flags": flags, "tensor": torch.tensor(ids)}[kind]

    assert_like_stock(ours, stock, prefix_allowed_tokens_fn=allowed, **options)
    assert set(converted) == {kind == "ids"}


@pytest.mark.parametrize(("model_type", "overrides"), [("t5", {}), ("mistral", {"sliding_window": 26})])
@choices
def test_a_long_text_and_a_filling_window(device, model_type, overrides, options):
    assert_like_stock(*pair(device, model_type, **overrides), new=60, **options)


@modes
def test_a_prompt_of_embeddings(device, options):
    ours, stock = pair(device)
    inputs = {"input_ids": None, "inputs_embeds": torch.randn(2, 5, stock.config.hidden_size, device=device)}
    inputs["attention_mask"] = torch.ones(2, 5, device=device, dtype=torch.long)
    assert_like_stock(ours, stock, **inputs, **options, no_repeat_ngram_size=2)


@modes
def test_a_prompt_in_int32(device, options):
    ours, stock = pair(device)
    assert_like_stock(ours, stock, input_ids=prompts(stock)["input_ids"].int(), no_repeat_ngram_size=2, **options)


@modes
def test_a_time_limit(device, options):
    ours, stock = pair(device)
    lengths = [assert_like_stock(ours, stock, max_time=limit, **options)["sequences"].shape[1] for limit in (0.0, 1e6)]
    assert lengths == [17, 26]


def test_in_and_out_of_inference_mode_and_after_an_interrupt(device):
    ours, stock = pair(device)
    with torch.inference_mode():
        assert_like_stock(ours, stock, **SAMPLING)
    with pytest.raises(KeyboardInterrupt):
        outcome(ours, streamer=FailingListener(KeyboardInterrupt), **SAMPLING)
    assert_like_stock(ours, stock, **SAMPLING)


@choices
def test_a_streamer_that_draws_random_numbers(device, options):
    class Drawing(Listener):
        def put(self, tokens):
            self.heard.append(torch.rand(2, device=device).tolist())

    ours, stock = pair(device)
    streamers, end = [Drawing(), Drawing()], outcome(stock, streamer=Drawing(), **options)["sequences"][:, -5].tolist()
    turns = iter(streamers)
    assert_like_stock(ours, stock, make_options=lambda: {"streamer": next(turns)}, eos_token_id=end, **options)
    assert streamers[0].heard == streamers[1].heard and len(streamers[0].heard) < 10


@modes
@pytest.mark.parametrize("returns", [{}, EVERYTHING], ids=["tokens", "everything"])
def test_unknown_processors_and_criteria_are_called_as_in_stock(device, options, returns):
    ours, stock = pair(device)
    logs = []

    def make_options():
        logs.append(log := [])

        def process(text, scores):
            log.append([text, scores.clone(), torch.rand(1, device=device)])
            return scores.add_(scores.roll(1, -1))

        def judge(text, scores):
            log.append([text, scores, torch.rand(1, device=device)])
            return (text[:, -1] % 7 == 0) & (text.shape[1] < 25)

        return {"logits_processor": [process], "stopping_criteria": [judge]}

    assert_like_stock(ours, stock, make_options=make_options, min_new_tokens=2, eos_token_id=9, **options, **returns)
    torch.testing.assert_close(*logs, atol=1e-3, rtol=1e-3)


def test_a_processor_that_changes_the_dtype(device):
    narrow = [lambda _, scores: scores.round().double()]
    found = assert_like_stock(
        *pair(device), logits_processor=narrow, **SAMPLING | EVERYTHING | {"output_logits": False}
    )
    assert found["scores"][0].dtype == torch.float64


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_callback_that_changes_a_known_processor(device, in_place, mode):
    def make_options():
        ban = transformers.SuppressTokensLogitsProcessor([1] * (128 if in_place else 1), device=device)

        class Banning(Listener):
            def put(self, tokens):
                banned = torch.arange(256, device=device)[tokens.flatten()[0].item() % 2 :: 2]
                ban.suppress_tokens = ban.suppress_tokens.copy_(banned) if in_place else banned

        return {"logits_processor": [ban], "streamer": Banning()}

    ours, stock = pair(device)
    with mode():
        parities = assert_like_stock(ours, stock, make_options=make_options)["sequences"][0, -10:] % 2
    assert parities.diff().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [SAMPLING, SAMPLING | PROCESSORS, SAMPLING | EVERYTHING, SAMPLING | BEAMS])
def test_sampling_from_nan_raises_and_leaves_the_device_usable(device, dtype, options):
    ours = pair(device, dtype=dtype)[0]
    outcome(ours, **options)
    expected, weight = outcome(ours, **options), ours.model.norm.weight.data
    original = weight.clone()
    weight.fill_(math.nan)
    with pytest.raises(RuntimeError, match="NaN or inf"):
        outcome(ours, **options)
    weight.copy_(original)
    assert_equal(outcome(ours, **options), expected)


@modes
def test_threads_get_their_own_text(device, options):
    ours = pair(device)[0]
    options = options | PROCESSORS | ({"top_k": 1} if "top_k" in options else {})  # threads share the generator
    texts = {}

    def run(cut):
        texts[cut] = outcome(ours, cut=cut, **options)["sequences"].tolist()

    threads = [threading.Thread(target=run, args=[cut]) for cut in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert texts == {cut: outcome(ours, cut=cut, **options)["sequences"].tolist() for cut in range(3)}


@modes
def test_the_sample_op_in_place_of_the_warpers(device, options, monkeypatch):
    """On a CPU the loop would not choose it."""
    calls, op = [], sample.sample
    monkeypatch.setattr(sample, "beats_sorting", lambda *_: True)
    monkeypatch.setattr(sample, "sample", lambda *args: calls.append(args[2:]) or op(*args))
    assert_like_stock(*pair(device), **options, **PROCESSORS)
    assert calls == [(1.3, 20, 0.9, 0.0)] * 10 * (options is SAMPLING)


@pytest.mark.gpu
@families
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("processors", [{}, PROCESSORS], ids=["plain", "processors"])
def test_the_sampling_kernels_give_the_text_of_stocks_warpers(model_type, dtype, processors, monkeypatch):
    ours, options = pair("cuda", model_type, dtype)[0], SAMPLING | processors | {"min_p": 0.02, "new": 40}
    outcome(ours, **options)
    with launched_kernels() as names:
        found = outcome(ours, **options)
    monkeypatch.setattr(sample, "beats_sorting", lambda *_: False)
    assert_equal(found, outcome(ours, **options))
    assert ("sample_fp32" if processors or dtype == torch.float32 else "sample") in names


@pytest.mark.gpu
@modes
def test_a_prompt_left_on_the_cpu(options):
    ours, stock = pair("cuda")
    inputs = {name: x.cpu() for name, x in prompts(stock).items()}
    found = assert_like_stock(ours, stock, **inputs, **options, **EVERYTHING, repetition_penalty=1.3)
    assert not found["sequences"].is_cuda


@pytest.mark.gpu
@modes
def test_cuda_as_the_default_device(options):
    ours, stock = pair("cuda")
    inputs = prompts(stock) | options | PROCESSORS | {"max_new_tokens": 10, "eos_token_id": list(range(12, 40))}
    texts = []
    for model in ours, stock:
        torch.manual_seed(1)
        with torch.device("cuda"):
            texts.append(model.generate(**inputs, max_time=1e6))
    assert torch.equal(*texts)


@pytest.mark.gpu
@modes
def test_a_side_stream(options):
    ours, stock = pair("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_like_stock(ours, stock, **options, **PROCESSORS)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@modes
def test_a_gpu_that_is_not_the_current_one(options):
    assert_like_stock(*pair("cuda:1"), **options, **PROCESSORS)

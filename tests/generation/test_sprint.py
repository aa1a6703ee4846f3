"""Plain greedy and sampling calls, whose tokens a graph picks, against stock."""

import pytest
import torch

from calls import Listener, families, generate, pair
from fastpatch import patch_report
from fastpatch.generation import choice, recording, sprint, step
from support import HALVES, launched_kernels

SAMPLING = {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9}
choices = pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampling"])


def plain(model, **options):
    """The text, what a streamer heard, and the next random numbers."""
    streamer = Listener()
    text = generate(model, **{"min_new_tokens": None, "eos_token_id": None, "streamer": streamer} | options)
    return text.tolist(), streamer.heard, torch.rand(3, device=model.device).tolist()


def has_sprinted(model):
    return any(recorded.feeder for recorded in model.generate.steps.values())


@pytest.mark.parametrize("model_type", ["llama", "t5", "gpt2"])
def test_each_change_of_settings_gives_stocks_text(device, model_type):
    ours, stock = pair(device, model_type)
    for options in [{}, SAMPLING, SAMPLING | {"temperature": 5.0}, {"do_sample": True, "min_p": 0.1}, {"cut": 3}]:
        assert plain(ours, **options) == plain(stock, **options)
        assert all(recorded.feeder for recorded in ours.generate.steps.values()) and has_sprinted(ours)
    assert patch_report(ours).replay_reason == "9 steps were replayed"


@families
@choices
def test_rows_that_end_at_any_step(device, model_type, options):
    ours, stock = pair(device, model_type)
    text = torch.tensor(plain(stock, **options)[0])
    plain(ours, **options)
    for first, second in [(-10, -10), (-10, -4), (-9, -8), (-8, -8), (-3, -6), (-2, -2), (-1, -5)]:
        ending = {"eos_token_id": [text[0, first].item(), text[1, second].item()], "pad_token_id": 3, **options}
        assert plain(ours, **ending) == plain(stock, **ending)
    assert plain(ours, new=10**9, **ending) == plain(stock, new=10**9, **ending) and has_sprinted(ours)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("t5", {}), ("mistral", {"sliding_window": 26})])
@choices
def test_across_larger_caches_and_a_filling_window(device, model_type, overrides, options, monkeypatch):
    monkeypatch.setattr(step, "_SMALLEST_CAPACITY", 8)
    monkeypatch.setattr(step, "_LARGEST_GROWTH", 24)
    ours, stock = pair(device, model_type, **overrides)
    expected = plain(stock, new=60, **options)
    assert plain(ours, new=60, **options) == expected == plain(ours, new=60, **options) and has_sprinted(ours)
    assert patch_report(ours).replay_reason == "59 steps were replayed"


def test_past_the_largest_cache_with_a_window_it_goes_on_eagerly(device, monkeypatch):
    monkeypatch.setattr(step, "_SMALLEST_CAPACITY", 32)
    monkeypatch.setattr(step, "_LARGEST_WITH_WINDOWS", 32)
    ours, stock = pair(device, "mistral", sliding_window=10)
    assert plain(ours, new=30, **SAMPLING) == plain(stock, new=30, **SAMPLING) and has_sprinted(ours)
    assert "until the text has reached" in patch_report(ours).replay_reason


def test_a_choice_that_cannot_be_recorded_runs_eagerly(device, monkeypatch):
    def refuse(function, *_):
        function()
        raise torch.OutOfMemoryError

    ours, stock = pair(device)
    generate(ours)
    monkeypatch.setattr(recording, "record", refuse)
    assert plain(ours, **SAMPLING) == plain(stock, **SAMPLING) and not has_sprinted(ours)


def test_in_and_out_of_inference_mode_and_after_an_interrupt(device):
    class Interrupting(Listener):
        def put(self, tokens):
            super().put(tokens)
            if len(self.heard) == 7:
                raise KeyboardInterrupt

    ours, stock = pair(device)
    with torch.inference_mode():
        assert plain(ours, **SAMPLING) == plain(stock, **SAMPLING)
    with pytest.raises(KeyboardInterrupt):
        plain(ours, streamer=Interrupting(), **SAMPLING)
    assert plain(ours, **SAMPLING) == plain(stock, **SAMPLING) and has_sprinted(ours)


def test_a_prompt_of_embeddings(device):
    ours, stock = pair(device)
    options = {"input_ids": None, "inputs_embeds": torch.randn(2, 5, stock.config.hidden_size, device=device)}
    options["attention_mask"] = torch.ones(2, 5, device=device, dtype=torch.long)
    assert plain(ours, **options) == plain(stock, **options) and has_sprinted(ours)


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.5}, {"max_time": 1e6}, {"token_type_ids": torch.tensor([[1, 2, 3]])}], ids=str
)
def test_other_calls_stay_in_transformers_loop(device, options, monkeypatch):
    monkeypatch.setattr(sprint, "finish", None)
    ours, stock = pair(device, "gpt2")
    options = {"input_ids": torch.tensor([[11, 12, 13]]), "attention_mask": torch.ones(1, 3).long(), **options}
    options = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    assert plain(ours, **options) == plain(stock, **options) and patch_report(ours).replayed


@pytest.mark.gpu
@families
@pytest.mark.parametrize("dtype", HALVES)
def test_the_sampling_kernel_gives_the_text_of_stocks_warpers(model_type, dtype, monkeypatch):
    ours, options = pair("cuda", model_type, dtype)[0], SAMPLING | {"min_p": 0.02, "new": 40}
    plain(ours, **options)
    with launched_kernels() as names:
        results = plain(ours, **options)
    monkeypatch.setattr(choice, "is_plain", lambda _: False)
    assert results == plain(ours, **options) and "sample" in names


@pytest.mark.gpu
def test_sampling_from_nan_raises_and_leaves_the_gpu_usable():
    ours = pair("cuda", dtype=torch.bfloat16)[0]
    plain(ours, **SAMPLING)
    expected, weight = plain(ours, **SAMPLING), ours.model.norm.weight.data
    original = weight.clone()

    class Spoiling(Listener):
        def put(self, tokens):
            super().put(tokens)
            if len(self.heard) == 5:
                weight.fill_(torch.nan)

    with pytest.raises(RuntimeError, match="NaN or inf"):
        plain(ours, streamer=Spoiling(), **SAMPLING)
    weight.copy_(original)
    assert plain(ours, **SAMPLING) == expected

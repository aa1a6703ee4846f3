"""The user's own code in a model gives stock's results and has stock's effects, whatever it reads or does.

Each case is a factor that a custom module multiplies by. Its `observe` changes what that reads, and gives what the code
has done so far. It is made anew for each model, so that the two share no state.
"""

import argparse
import collections
import contextvars
import copy
import functools
import itertools
import logging
import os
import random
import signal
import threading
import time
import types

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calls import LOGITS, generate
from fastpatch import patch_model, patch_report
from fastpatch.graphs import recording
from pass_cases import WARM_UP, compare, counts, pair, text
from support import tiny
from tape import as_torchs

pytestmark = pytest.mark.usefixtures("replay_on_cpu")
Case = collections.namedtuple("Case", "factor observe is_watchable")
GAIN = 1.0


def on(holder, is_watchable=True):
    holder.gain = 1.0
    return Case(lambda: holder.gain, lambda gain: setattr(holder, "gain", gain), is_watchable)


def in_items(holder, is_watchable=True):
    return Case(lambda: float(holder[0]), lambda gain: holder.__setitem__(0, gain), is_watchable)


def a_global():
    return Case(lambda: GAIN, lambda gain: globals().update(GAIN=gain), True)


def a_closure():
    value = 1.0

    def change(gain):
        nonlocal value
        value = gain

    return Case(lambda: value, change, True)


def a_default():
    def factor(gain=1.0):
        return gain

    return Case(factor, lambda gain: setattr(factor, "__defaults__", (gain,)), True)


def deep_inside():
    root = leaf = types.SimpleNamespace(gain=1.0)
    for _ in range(8):
        root = types.SimpleNamespace(a=root)
    return Case(lambda: root.a.a.a.a.a.a.a.a.gain, lambda gain: setattr(leaf, "gain", gain), True)


def a_property():
    class Settings:
        gain = property(lambda self: self.stored)

    settings = Settings()
    settings.stored = 1.0
    return Case(lambda: settings.gain, lambda gain: setattr(settings, "stored", gain), True)


def a_table_of_functions():
    table = {"gain": lambda: 1.0}
    return Case(lambda: table["gain"](), lambda gain: table.update(gain=lambda: gain), True)


def a_list_replaced_by_an_equal_one():
    holder, turns = types.SimpleNamespace(gains=[1.0]), itertools.count()

    def change(gain):
        if next(turns) % 2:
            holder.gains[0] = gain
        else:
            holder.gains = list(holder.gains)

    return Case(lambda: holder.gains[0], change, True)


def the_length_of_an_empty_tensor():
    holder = types.SimpleNamespace(x=torch.empty(4, 0))
    return Case(lambda: len(holder.x) / 4, lambda gain: setattr(holder, "x", torch.empty(int(4 * gain), 0)), True)


def a_context_variable():
    variable = contextvars.ContextVar("gain", default=1.0)
    return Case(lambda: variable.get(), lambda gain: variable.set(gain) and None, False)


def the_environment():
    return Case(lambda: float(os.environ["GAIN"]), lambda gain: os.environ.update(GAIN=str(gain)), False)


def a_cached_singleton():
    settings = functools.cache(lambda: types.SimpleNamespace(gain=1.0))
    return Case(lambda: settings().gain, lambda gain: setattr(settings(), "gain", gain), False)


def a_computed_name():
    holder, part = type("Holder", (), {"my_gain": 1.0}), "gain"
    return Case(lambda: getattr(holder, f"my_{part}"), lambda gain: setattr(holder, "my_gain", gain), False)


def a_bound_generator():
    def factor(generator):
        return 1 + generator.random()

    return Case(functools.partial(factor, random.Random(0)), lambda _: None, False)


def pythons_generator():
    return Case(lambda: 1 + random.random(), lambda gain: random.seed(gain), False)


def numpys_generator():
    return Case(lambda: 1 + np.random.rand(), lambda _: np.random.seed(0), False)


def a_counter():
    counter = itertools.count()
    return Case(lambda: 1 + next(counter) % 3, lambda _: None, False)


def a_clock():
    return Case(lambda: 1 + (time.time() < 0), lambda _: None, False)


def appending_to(log):
    return Case(lambda: log.append(1) or 1.0, lambda _: len(log), False)


def a_log_message():
    logger, records = logging.Logger("user"), []
    logger.addFilter(records.append)
    return Case(lambda: logger.warning("a call") or 1.0, lambda _: len(records), False)


def a_count_on_a_class():
    class Calls:
        count = 0

    def factor():
        Calls.count += 1
        return 1.0

    return Case(factor, lambda _: Calls.count, False)


CASES = {
    "a class": lambda: on(type("Settings", (), {})),
    "a Python module": lambda: on(types.ModuleType("settings")),
    "a namespace": lambda: on(argparse.Namespace()),
    "slots": lambda: on(type("Settings", (), {"__slots__": ("gain",)})()),
    "a thread's own": lambda: on(threading.local(), False),
    "a subclass of that": lambda: on(type("Settings", (threading.local,), {})(), False),
    "a deque's item": lambda: in_items(collections.deque([1.0])),
    "a long list's item": lambda: in_items([1.0] * 5000, False),
    "a small array": lambda: in_items(np.ones(2)),
    "a large array": lambda: in_items(np.ones(5000), False),
    "a large tensor on the host": lambda: in_items(torch.ones(5000), None),
    "appending to a deque": lambda: appending_to(collections.deque()),
    "appending to a long list": lambda: appending_to([0] * 5000),
    **{
        case.__name__.replace("_", " "): case
        for case in (
            *(a_global, a_closure, a_default, deep_inside, a_property, a_table_of_functions),
            *(a_list_replaced_by_an_equal_one, the_length_of_an_empty_tensor, a_context_variable, the_environment),
            *(a_cached_singleton, a_computed_name, a_bound_generator, pythons_generator, numpys_generator),
            *(a_counter, a_clock, a_log_message, a_count_on_a_class),
        )
    },
}
every_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("GAIN", "1")


def scaled(cls, factor):
    class Scaled(cls):
        def forward(self, x):
            return super().forward(x) * factor()

    return Scaled


def outcomes(make, build, call, counts_of_calls):
    """For the patched model and for stock: all results and effects, as the gain changes twice and then returns."""
    found = []
    for is_patched in True, False:
        case = make()
        model, results = build(case), []
        model = patch_model(model) if is_patched else model
        for gain, count in zip((1.0, 0.5, 0.25, 1.0), counts_of_calls, strict=True):
            results.append(case.observe(gain))
            torch.manual_seed(0)
            results += [call(model) for _ in range(count)][-2:]
        found.append((model, [*results, case.observe(1.0)]))
    torch.testing.assert_close(found[0][1], found[1][1], atol=2e-4, rtol=1e-3)
    return found[0][0], case.is_watchable


def with_a_custom(device, path, case):
    model = pair(device, "llama", "ForCausalLM", pad_token_id=0)[1]
    module = model.get_submodule(path)
    module.__class__ = scaled(type(module), case.factor)
    return model


@every_case
def test_in_a_forward(device, make):
    build = functools.partial(with_a_custom, device, "model.layers.1.mlp.down_proj")
    call = torch.no_grad()(lambda model: model(**text(device), use_cache=False).logits)
    model, is_watchable = outcomes(make, build, call, (WARM_UP + 2, 2, 2, 2))
    assert is_watchable in (None, counts(model).replayed >= 2), counts(model)


@every_case
def test_in_a_training_step(device, make):
    def step(model):
        inputs = text(device)
        model.train().zero_grad()
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        return model.model.embed_tokens.weight.grad

    build = functools.partial(with_a_custom, device, "model.layers.1.mlp.down_proj")
    model, is_watchable = outcomes(make, build, step, (WARM_UP + 3, 2, 2, 2))
    assert is_watchable in (None, counts(model, "training").replayed >= 2), counts(model, "training")


@every_case
@pytest.mark.parametrize("path", ["model.layers.1.mlp.down_proj", "lm_head"])
def test_in_a_decode_step(device, make, path):
    def call(model):
        return generate(model, new=7, return_dict_in_generate=True, output_logits=True).logits

    model, is_watchable = outcomes(make, functools.partial(with_a_custom, device, path), call, (2, 1, 1, 1))
    replays = counts(model, "generate")
    assert replays.replayed == 5 if path == "lm_head" else is_watchable in (None, replays.replayed == 5), replays


@every_case
def test_in_a_norm(device, make):
    def build(case):
        class Norm(nn.Module):
            def forward(self, x):
                return (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + case.factor()).rsqrt()).to(x.dtype)

        return Norm()

    outcomes(make, build, lambda model: model(torch.randn(3, 64, device=device)), (2, 2, 2, 2))


@pytest.mark.parametrize(("path", "turns"), [("lm_head", 2), ("model.layers.1.mlp.down_proj", 4)])
@torch.no_grad()
def test_the_stock_modules_beside_it_still_replay(device, path, turns):
    stock = with_a_custom(device, path, a_context_variable())
    ours = patch_model(copy.deepcopy(stock))
    assert compare(ours, stock, lambda: text(device) | {"use_cache": False}, calls=turns * WARM_UP + 2)


def test_a_gradient_reversal_follows_its_schedule(device):
    def make():
        schedule = types.SimpleNamespace(gain=1.0)

        class Reversal(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
            backward = staticmethod(lambda ctx, gradient: -schedule.gain * gradient)

        return Case(Reversal, lambda gain: setattr(schedule, "gain", gain), False)

    def build(case):
        class Reversed(nn.Linear):
            def forward(self, x):
                return case.factor.apply(super().forward(x))

        model = pair(device, "llama", "ForCausalLM")[1].train()
        model.model.layers[1].mlp.down_proj.__class__ = Reversed
        return model

    def step(model):
        model.zero_grad()
        model(**text(device), use_cache=False).logits.square().mean().backward()
        return model.model.embed_tokens.weight.grad

    outcomes(make, build, step, (WARM_UP + 4, 2, 2, 2))


@torch.no_grad()
def test_a_dictionary_that_it_is_given_is_filled(device):
    class Filling(transformers.BertModel):
        def forward(self, found, **inputs):
            found["mean"] = (output := super().forward(**inputs))[0].mean()
            return output

    ours = patch_model(Filling(pair(device)[1].config).to(device).eval())
    for _ in range(WARM_UP + 4):
        output = ours(found := {}, **text(device))
        assert found["mean"] == output[0].mean()


def test_a_hook_in_a_dictionary_that_has_replaced_an_equal_one(device):
    (ours, stock), seen = pair(device), []
    assert compare(ours, stock, lambda: text(device)) == 2
    ours.pooler._forward_hooks = collections.OrderedDict()
    assert compare(ours, stock, lambda: text(device), calls=1) == 1
    ours.pooler.register_forward_hook(lambda *_: seen.append(1))
    assert compare(ours, stock, lambda: text(device), calls=1) == 0 and seen


def test_a_function_that_is_replaced_deep_in_a_library(device, monkeypatch):
    ours, stock = pair(device, "llama", "ForCausalLM")
    assert compare(ours, stock, lambda: text(device)) == 2
    attention = transformers.integrations.sdpa_attention
    monkeypatch.setattr(attention, "repeat_kv", lambda x, count: x.repeat(1, count, 1, 1))
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: x.tanh())
    assert compare(ours, stock, lambda: text(device), calls=2) == 0


def test_a_forward_that_is_replaced_on_the_models_class(device, monkeypatch):
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device)) == 2
    monkeypatch.setattr(type(stock), "forward", lambda self, input_ids, **_: self.embeddings(input_ids))
    assert compare(ours, stock, lambda: text(device), calls=2) == 0


def test_another_choice_of_attention_kernels_has_graphs_of_its_own(device):
    ours, stock = pair(device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert compare(ours, stock, lambda: text(device)) == 2
    with sdpa_kernel(SDPBackend.MATH):
        assert compare(ours, stock, lambda: text(device), calls=1) == 0


@pytest.mark.parametrize("role", ["logits_processor", "streamer"])
@pytest.mark.parametrize("change", ["setting", "weight"])
def test_a_callback_changes_the_model_during_a_call(device, role, change):
    class Changing:
        def __init__(self, model):
            self.norm, self.turns = model.model.norm, itertools.count()

        def __call__(self, _, scores):
            self.put(None)
            return scores

        def put(self, _):
            if next(self.turns) != 6:
                return
            if change == "setting":
                self.norm.variance_epsilon = 3.0
            else:
                self.norm.weight.mul_(2)

        def end(self):
            pass

    models, results = pair(device, "llama", "ForCausalLM", pad_token_id=0), []
    for model in models:
        callback = {role: Changing(model) if role == "streamer" else [Changing(model)]}
        results.append(generate(model, new=12, return_dict_in_generate=True, output_logits=True, **callback).logits)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    assert patch_report(models[0]).replayed


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    return model.eval()


def test_adapters_by_turns_find_their_graphs(device):
    models = ours, stock = [with_lora(model) for model in pair(device, "llama", "ForCausalLM", pad_token_id=0)]
    for turn in range(3):
        for name in "default", "other", None:
            for model in models:
                model.base_model.enable_adapter_layers()
                model.set_adapter(name) if name else model.base_model.disable_adapter_layers()
            assert torch.equal(generate(ours), generate(stock))
            assert compare(ours, stock, lambda: text(device), calls=1 if turn else 2 * WARM_UP)
    assert counts(ours, "generate").recordings == 3


def test_another_threads_change_during_a_recording_stays(device, monkeypatch):
    ours, stock = (with_lora(model) for model in pair(device, "llama", "ForCausalLM"))
    record = recording.record

    def change_and_record(*arguments):
        thread = threading.Thread(target=ours.base_model.disable_adapter_layers)
        thread.start(), thread.join()
        return record(*arguments)

    monkeypatch.setattr(recording, "record", change_and_record)
    compare(ours, stock, lambda: text(device), calls=WARM_UP)
    stock.base_model.disable_adapter_layers()
    compare(ours, stock, lambda: text(device), calls=2)
    for model in ours, stock:
        model.base_model.enable_adapter_layers()
    assert compare(ours, stock, lambda: text(device), calls=2) == 0


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_a_signal_handlers_exception_reaches_the_caller(device, monkeypatch, error):
    (ours, stock), record = pair(device, "llama", "ForCausalLM", pad_token_id=0), recording.record

    def handler(*_):
        raise error("too slow")

    def interrupted(function, *rest):
        return record(lambda: (signal.raise_signal(signal.SIGUSR1), function()), *rest)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(recording, "record", interrupted)
            for call in lambda: generate(ours), lambda: compare(ours, stock, lambda: text(device)):
                with pytest.raises(error, match="too slow"):
                    call()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert torch.equal(generate(ours), generate(stock)) and patch_report(ours).replayed
    assert compare(ours, stock, lambda: text(device), calls=2 * WARM_UP)


def test_patching_leaves_another_threads_random_numbers_alone():
    class Drawing(nn.LayerNorm):
        def forward(self, x):
            states.append(torch.default_generator.get_state())
            return super().forward(x)

    Drawing.forward, states = as_torchs(Drawing.forward), []
    patch_model(Drawing(8))
    assert states and all(torch.equal(state, torch.get_rng_state()) for state in states)


class LouderWithoutAMask(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    """transformers drops a mask that hides nothing. On 5.17, Doge's attention then stops being causal."""

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        output = super().forward(hidden_states, attention_mask=attention_mask, **kwargs)
        return output + 1 if attention_mask is None else output


@pytest.mark.parametrize("model_type", ["llama", "doge"])
def test_a_graph_from_padded_calls_gives_stocks_result_without_padding(device, model_type):
    stock = tiny(model_type, device)
    if model_type == "llama":
        stock.model.layers[0].__class__ = LouderWithoutAMask
    ours = patch_model(copy.deepcopy(stock))
    compare(ours, stock, lambda: text(device))
    compare(ours, stock, lambda: text(device, padded=False), calls=2)
    assert counts(ours).recordings


@pytest.mark.parametrize("is_padded_first", [True, False])
def test_a_decode_step_from_padded_calls_does_not_serve_those_without(device, is_padded_first):
    stock = tiny("llama", device)
    stock.model.layers[0].__class__ = LouderWithoutAMask
    ours = patch_model(copy.deepcopy(stock))
    for is_padded in is_padded_first, is_padded_first, not is_padded_first, is_padded_first:
        inputs = {name: x.flip(1) for name, x in text(device, padded=is_padded).items()}
        logits = [generate(model, **inputs, **LOGITS).logits for model in (ours, stock)]
        torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
        assert patch_report(ours).replayed or not (is_padded and is_padded_first)

"""Equal layers share one program when a step is recorded. A layer that differs in any way computes its own result."""

import copy
import sys
from collections import Counter

import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

from calls import LOGITS, assert_same, generate, pair
from fastpatch import patch_model, patch_report
from fastpatch.generation.step_runs import StepRuns
from fastpatch.graphs import layers
from fastpatch.programs.program import Program
from support import tiny
from tape import as_torchs

DEPTH = 6


def deep(model_type):
    """The overrides that give a tiny model three times its layers."""
    config = tiny(model_type).config
    depths = "num_hidden_layers", "decoder_layers", "num_layers", "num_decoder_layers", "n_layer"
    return {name: 3 * vars(config)[name] for name in (*depths, "layer_types") if vars(config).get(name)}


@pytest.fixture
def repeats(monkeypatch):
    """For each whole run of a step, how many of its layers a program has run."""
    counts, whole_step, repeat = [], StepRuns.whole_step, layers._Call.repeat

    def counted_step(runs):
        counts.append(0)
        try:
            return whole_step(runs)
        finally:
            counts.append(None)

    def counted_repeat(call, program):
        if counts and counts[-1] is not None:
            counts[-1] += 1
        return repeat(call, program)

    monkeypatch.setattr(StepRuns, "whole_step", counted_step)
    monkeypatch.setattr(layers._Call, "repeat", counted_repeat)
    return lambda: set(counts) - {None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [("llama", 1), ("gpt2", 1), ("qwen3_moe", 1), ("bart", 1), ("t5", 2), ("lfm2", 2), ("qwen3_5_text", 2),
     ("deepseek_v3", 2), ("gemma3_text", 3), ("gpt_oss", 4)],
)  # fmt: skip
def test_programs_give_the_bits_of_each_layers_own_python(device, model_type, kinds, dtype, repeats, monkeypatch):
    stock = tiny(model_type, device, dtype, **deep(model_type))
    shared = generate(ours := patch_model(copy.deepcopy(stock)), **LOGITS).logits
    if not patch_report(ours).replayed:
        assert (device, dtype) == ("cuda", torch.float32) and "Experts" in patch_report(ours).replay_reason
        return
    assert min(repeats()) >= DEPTH - kinds
    monkeypatch.setattr(layers, "_MOST_UNUSED", 0)
    torch.testing.assert_close(shared, generate(patch_model(stock), **LOGITS).logits, atol=0, rtol=0)


def test_a_model_with_the_fused_loss_shares_programs_too(device, repeats):
    stock = tiny("llama", device, num_hidden_layers=DEPTH)
    assert_same(patch_model(copy.deepcopy(stock), fused_loss=True), stock)
    assert repeats() == {DEPTH - 1}


def test_the_python_that_a_first_call_runs_hardly_grows_with_depth(device):
    def layer_calls(depth):
        ours, calls = pair(device, num_hidden_layers=depth)[0], Counter()
        sys.setprofile(lambda frame, event, _: calls.update([frame.f_code] * (event == "call")))
        try:
            generate(ours, new=4)
        finally:
            sys.setprofile(None)
        assert patch_report(ours).replayed
        return calls[modeling_llama.LlamaMLP.forward.__code__]

    real_steps = 2  # those that verify the graph, as the prompt runs on a program
    assert layer_calls(12) - layer_calls(4) == real_steps * 8


def with_lora_on(*names):
    def change(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=list(names), init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).eval()

    return change


def tie(model):
    model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight


def swap_indices(model):
    for layer, index in zip(model.model.layers[3:5], (4, 3), strict=True):
        layer.self_attn.layer_idx = index


def transpose_weight(model):
    weight = model.model.layers[4].mlp.down_proj.weight
    weight.data = weight.data.t().contiguous().t()


CHANGES = {
    "a scale": (lambda m: setattr(m.model.layers[4].self_attn, "scaling", 0.5), 2),
    "an epsilon": (lambda m: setattr(m.model.layers[3].input_layernorm, "variance_epsilon", 0.5), 2),
    "an activation": (lambda m: setattr(m.model.layers[5].mlp, "act_fn", torch.nn.Tanh()), 2),
    "a bias": (lambda m: setattr(m.model.layers[2].mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(192))), 2),
    "a layout": (transpose_weight, 2),
    "weights that only the first layer ties": (tie, 2),
    "LoRA on one layer": (with_lora_on("layers.4.self_attn.q_proj"), 2),
    "LoRA on all": (with_lora_on("q_proj", "down_proj"), 1),
    "indices in another order": (swap_indices, 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_layer_that_differs_gets_a_program_of_its_own(device, name, repeats):
    (change, kinds), stock = CHANGES[name], tiny("llama", num_hidden_layers=DEPTH)
    change(stock)
    assert_same(patch_model(copy.deepcopy(stock.to(device))), stock)
    assert repeats() == {DEPTH - kinds}


WINDOWS = [1.0, 1.0, 1.0, 1.0, 0.5, 1.0]
USES_OF_THE_INDEX = {
    "a comparison": lambda attention, cache, rows: 0.5 if attention.layer_idx >= 4 and rows > 2 else 1.0,
    "a subscript": lambda attention, cache, rows: WINDOWS[attention.layer_idx] if rows > 2 else 1.0,
    "a sum": lambda attention, cache, rows: 1 / (1 + attention.layer_idx * (rows > 2)),
    "a key": lambda attention, cache, rows: {4: 0.5}.get(attention.layer_idx, 1.0) if rows > 2 else 1.0,
    "a name": lambda attention, cache, rows: 0.5 if rows > 2 and f"{attention.layer_idx}" == "4" else 1.0,
    "another layer's cache": lambda attention, cache, rows: 1 / cache.get_seq_length(0),
}


@pytest.mark.parametrize("use", USES_OF_THE_INDEX)
def test_library_code_that_uses_its_index_runs_for_each_layer(device, use, repeats, monkeypatch):
    """Most of these show only at a later batch size, whose step follows a precedent."""
    real, factor = modeling_llama.LlamaAttention.forward, as_torchs(USES_OF_THE_INDEX[use])

    def forward(self, *args, **kwargs):
        out, weights = real(self, *args, **kwargs)
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        return out * (factor(self, cache, len(out)) if cache is not None and out.shape[1] == 1 else 1), weights

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", as_torchs(forward))
    ours, stock = pair(device, num_hidden_layers=DEPTH)
    for rows in 2, 3:
        assert_same(ours, stock, rows=rows)
    assert 0 in repeats()


@pytest.mark.parametrize("first_wrong", [0, 2])
def test_a_program_that_reads_the_wrong_weights_is_never_trusted(device, first_wrong, monkeypatch):
    """From the third repeat on, the fault lies in layers that the comparisons leave out."""
    run, seen = Program.run, {}

    def faulty(program, inputs):
        earlier = seen.setdefault(id(program), (program, []))[1]
        earlier.append(inputs)
        is_wrong = len(earlier) > first_wrong
        return run(program, [x.flip(0) if is_wrong and isinstance(x, torch.nn.Parameter) else x for x in inputs])

    monkeypatch.setattr(Program, "run", faulty)
    ours, stock = pair(device, num_hidden_layers=DEPTH)
    for _ in range(2):
        assert_same(ours, stock, new=30)
    assert "unfused" in patch_report(ours).replays["generate"].verdict

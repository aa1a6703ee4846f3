"""T5 attention with the bias looked up from its table, and every call that must stay on the stock path."""

import copy
import inspect
import runpy
import sys
import textwrap

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import half_products
import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.patching.t5 import attention as t5_attention
from support import HALVES, assert_as_accurate, launched_kernels, logits, pretrained, tiny


@pytest.fixture
def fused(monkeypatch):
    """An entry for each attention that took the fused path."""
    calls, attend = [], t5_attention.attend
    monkeypatch.setattr(t5_attention, "attend", lambda *args, **kwargs: calls.append(1) or attend(*args, **kwargs))
    return calls


@pytest.fixture
def trains_anywhere(monkeypatch):
    """Training takes the fused path even where that runs on the references."""
    monkeypatch.setattr(t5_attention, "_trains_on_kernel", lambda stack: True)


def pair(device, model_type="t5", **overrides):
    stock = tiny(model_type, device, **overrides)
    return patch_model(copy.deepcopy(stock)), stock


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=2e-4)


def long_inputs(device, length=300, decoder_length=150):
    def mask(size, rows):
        position = torch.arange(size, device=device)
        return torch.stack([position >= 0, position < size // 3, rows(position)]).long()

    return {
        "input_ids": torch.randint(10, 90, (3, length), device=device),
        "attention_mask": mask(length, lambda position: position > length // 2),
        "decoder_input_ids": torch.randint(10, 90, (3, decoder_length), device=device),
        "decoder_attention_mask": mask(decoder_length, lambda position: position % 3 != 1),
    }


@pytest.mark.parametrize("model_type", ["t5", "mt5", "umt5"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@torch.no_grad()
def test_long_padded_batches(device, fused, model_type, implementation, dtype):
    stock, inputs = tiny(model_type, device, dtype, attn_implementation=implementation), long_inputs(device)
    ours = patch_model(copy.deepcopy(stock))
    fused.clear()
    with half_products.through_fp32():
        results = [model(**inputs).logits for model in (ours, stock, copy.deepcopy(stock).double())]
    assert_as_accurate(*results)
    # On transformers 5.17 UMT5's decoder is causal under one implementation and not under another.
    assert len(fused) == (6 if stock.decoder.block[0].layer[0].SelfAttention.is_causal else 2)


@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (16, 20), (64, 1000), (33, 77)])
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_buckets_equal_stocks_at_every_distance(device, stack, buckets, distance):
    models = pair(device, relative_attention_num_buckets=buckets, relative_attention_max_distance=distance)
    ours, stock = (getattr(model, stack).block[0].layer[0].SelfAttention for model in models)
    table, reach = ours._bias_table(), 100_000
    index = torch.arange(-reach, reach + 1, device=device).clamp(-(radius := table.shape[1] // 2), radius) + radius
    assert torch.equal(table[:, index], stock.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0])


def test_a_bias_that_reaches_too_far_stays_stock():
    ours, _ = pair("cpu", relative_attention_max_distance=3000)
    assert "its bias still changes beyond 1024 tokens" in str(patch_report(ours))


@torch.no_grad()
def test_the_encoder_alone(device, fused):
    stock = transformers.T5EncoderModel(tiny("t5").config).to(device).eval()
    ours, inputs = patch_model(copy.deepcopy(stock)), long_inputs(device)
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    fused.clear()
    assert_same(ours(tokens, mask)[0], stock(tokens, mask)[0])
    assert_same(ours.encoder(tokens, mask.float())[0], stock.encoder(tokens, mask.float())[0])
    assert len(fused) == 4


@torch.no_grad()
def test_a_cache_fed_in_chunks(device, fused):
    (ours, stock), inputs = pair(device), long_inputs(device)
    expected, cache = stock(**inputs).logits, None
    fused.clear()
    for start, end in [(0, 70), (70, 71), (71, 150)]:
        chunk = {"decoder_input_ids": inputs["decoder_input_ids"][:, start:end], "past_key_values": cache}
        out = ours(
            **inputs | chunk | {"decoder_attention_mask": inputs["decoder_attention_mask"][:, :end]}, use_cache=True
        )
        cache = out.past_key_values
        assert_same(out.logits, expected[:, start:end])
    assert len(fused) == 14  # a single token in fp32 stays stock


@pytest.mark.gpu
@torch.no_grad()
def test_single_tokens_on_the_kernel(fused):
    stock, inputs = tiny("t5", "cuda", torch.bfloat16), long_inputs("cuda", decoder_length=40)
    ours, tokens = patch_model(copy.deepcopy(stock)), inputs.pop("decoder_input_ids")
    del inputs["decoder_attention_mask"]
    fused.clear()
    steps, cache = [], None
    for token in tokens.split(1, 1):
        out = ours(**inputs, decoder_input_ids=token, past_key_values=cache, use_cache=True)
        steps, cache = [*steps, out.logits], out.past_key_values
    assert len(fused) == 6 * 40
    others = (model(**inputs, decoder_input_ids=tokens).logits for model in (stock, copy.deepcopy(stock).double()))
    assert_as_accurate(torch.cat(steps, 1), *others)


def custom_mask(inputs):
    return {"attention_mask": torch.rand(2, 1, 16, 16, device=inputs["input_ids"].device) < 0.8}


@pytest.mark.parametrize(
    "change",
    [
        custom_mask,
        lambda inputs: {"attention_mask": inputs["attention_mask"] * torch.arange(2).to(inputs["input_ids"])[:, None]},
        lambda inputs: {"is_causal": True},
    ],
    ids=["4-D mask", "a row of padding alone", "is_causal"],
)
@torch.no_grad()
def test_calls_that_stay_stock(device, fused, change):
    ours, stock = pair(device)
    inputs = tiny_models.inputs(stock, padded=True)
    inputs = {name: x for name, x in (inputs | change(inputs)).items() if name != "decoder_input_ids"}
    fused.clear()
    assert_same(ours.encoder(**inputs)[0], stock.encoder(**inputs)[0])
    assert not fused


@torch.no_grad()
def test_output_attentions(device, fused):
    ours, stock = pair(device, attn_implementation="eager")
    outputs = [model(**tiny_models.inputs(stock, padded=True), output_attentions=True) for model in (ours, stock)]
    assert_same(*([out.encoder_attentions, out.decoder_attentions, out.cross_attentions] for out in outputs))
    fused.clear()
    logits(ours)
    assert len(fused) == 6


def test_one_stock_attention_keeps_its_stack_stock(device, fused):
    ours, stock = pair(device)
    patch_model(ours, exclude="encoder.block.1")
    fused.clear()
    assert_same(logits(ours, padded=True), logits(stock, padded=True))
    assert len(fused) == 4


@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_training_follows_changes_inside_the_blocks(device, trains_anywhere, model_type):
    models = [model.train() for model in pair(device, model_type, dropout_rate=0.0)]
    for model in models:  # as Trainer and its users do
        model.decoder.config.use_cache, model.decoder.block[0].layer[0].dropout.p = False, 0.0
    assert_same(*(logits(model, padded=True) for model in models))
    assert patch_report(models[0]).programs.served == 4
    for model in models:
        model.encoder.block[0].layer[0].dropout = torch.nn.Tanh().eval()
        model.encoder.block[1].layer[1].DenseReluDense.wo.register_forward_hook(lambda *args: 2 * args[2])
        model.decoder.block[0].layer[1].EncDecAttention.k.bias = torch.nn.Parameter(torch.arange(128.0, device=device))
        model.decoder.block[1].layer[0].SelfAttention.v.register_forward_hook(lambda *args: 2 * args[2])
    assert_same(*(logits(model, padded=True) for model in models))


@pytest.mark.parametrize(
    "values",
    [
        "value_states",
        "value_states.clamp(-8, 8)",
        "value_states * (2 if input_shape[1] > 12 else 1)",
        "value_states * (self.layer_idx + 1)",
    ],
)
def test_an_attention_with_a_step_of_its_own_keeps_it(tmp_path, fused, trains_anywhere, values):
    stock = tiny("t5", dropout_rate=0.0).train()
    attentions = list(filter(t5_attention.is_attention, stock.modules()))
    body = textwrap.dedent(inspect.getsource(type(attentions[0]).forward))
    body = body.replace("    attention_interface: ", f"    value_states = {values}\n    attention_interface: ")
    (tmp_path / "edited.py").write_text(body)
    scope = runpy.run_path(tmp_path / "edited.py", vars(sys.modules[type(stock).__module__]))
    edited = type("Edited", (type(attentions[0]),), {"forward": scope["forward"]})
    for attention in attentions:
        attention.__class__ = edited
        attention.v.weight.data *= 10
    ours = patch_model(copy.deepcopy(stock))
    fused.clear()
    assert_same(logits(ours), logits(stock))
    assert len(fused) == 6


@torch.no_grad()
def test_new_buckets_after_a_second_patch(fused):
    (ours, stock), inputs = pair("cpu"), long_inputs("cpu", 150, 20)
    ours(**inputs)
    for module in filter(t5_attention.is_attention, (*ours.modules(), *stock.modules())):
        module.relative_attention_max_distance = 127  # other buckets, which end at the same distance
    patch_model(ours)
    fused.clear()
    assert_same(ours(**inputs).logits, stock(**inputs).logits)
    assert len(fused) == 6


def test_the_stock_path_gets_a_contiguous_bias():
    ours, stock = (model.encoder.block[0].layer[0].SelfAttention.compute_bias(5, 7) for model in pair("cpu"))
    assert ours.is_contiguous() and torch.equal(ours, stock)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.gpu
@torch.no_grad()
def test_neither_the_bias_nor_a_mask_is_built():
    model, inputs = patch_model(tiny("t5", "cuda", torch.bfloat16)), long_inputs("cuda", 4096, 4096)
    model(**inputs)  # A first call runs one layer several times, to trace it.
    with launched_kernels() as names:
        model(**inputs)
    assert sum(name.startswith("attention") for name in names) == 6
    with LargestTensor() as largest:
        model(**inputs)
    assert largest.size < 4096**2


@pytest.mark.hub
@pytest.mark.parametrize("dtype", HALVES)
@torch.no_grad()
def test_pretrained_t5_in_half_types(device, fused, dtype):
    name = pretrained("google-t5/t5-small")
    stock, exact = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=d).to(device) for d in (dtype, torch.float64)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        "translate English to German: The house is wonderful.",
        "summarize: " + "The river rose in the night. " * 30,
    ]
    inputs = tokenizer(
        texts, text_target=["Das Haus ist wunderbar.", "The river rose."], padding=True, return_tensors="pt"
    )
    ours = patch_model(copy.deepcopy(stock))
    fused.clear()
    with half_products.through_fp32():
        assert_as_accurate(*(model(**inputs.to(device)).logits for model in (ours, stock, exact)))
    assert len(fused) == 18

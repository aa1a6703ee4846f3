"""T5 trained with its bias looked up from the table."""

import copy
import random
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import half_products
from fastpatch import patch_model, patch_report
from fastpatch.compat import caches, modeling
from fastpatch.patching.t5 import attention as t5_attention
from steps import assert_as_accurate_a_step, assert_same_step, batch, step
from support import allowed_error, error, launched_kernels, logits, pretrained, tiny


@pytest.fixture
def tables(monkeypatch, device):
    """An entry for each bias table that was made. The CPU goes the GPU's way, on the reference."""
    made, real = [], t5_attention.PatchedT5Attention._bias_table
    if device == "cpu":
        monkeypatch.setattr(t5_attention, "_trains_on_kernel", lambda _: True)
    monkeypatch.setattr(
        t5_attention.PatchedT5Attention, "_bias_table", lambda *args, **kwargs: made.append(1) or real(*args, **kwargs)
    )
    return made


def long_batch(device):
    tokens, mask = torch.randint(10, 90, (2, 200), device=device), torch.ones(2, 200, device=device)
    mask[1, 150:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, :90].flip(0), "decoder_input_ids": None}


def trainable(model_type, device, dtype, dropout=0.0):
    """No ReLU: in so small a model, one unit that rounds to the other side of zero decides a gradient's error."""
    settings = {"dropout_rate": dropout, "decoder_start_token_id": 0, "dense_act_fn": "gelu_new"}
    return tiny(model_type, device, dtype, **settings).train()


@pytest.mark.parametrize("model_type", ["t5", "mt5", "umt5"])
@pytest.mark.parametrize(
    ("autocast", "reentrant"), [(None, None), (None, True), (torch.bfloat16, False), (torch.float16, None)]
)
def test_every_gradient(device, tables, model_type, autocast, reentrant):
    stock = trainable(model_type, device, torch.float32 if autocast else torch.bfloat16)
    if reentrant is not None:
        stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours = patch_model(copy.deepcopy(stock))
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tables.clear()
    assert_as_accurate_a_step(ours, stock, autocast, scale=64, **long_batch(device))
    assert tables


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_checkpointing_draws_the_same_dropout(monkeypatch, device, tables, model_type, reentrant):
    if reentrant:  # Such a checkpoint keeps torch's dropout, and so must the steps that it is compared with.
        monkeypatch.setattr("fastpatch.patching.programs.call._may_draw_other_masks", lambda _: False)
    model, inputs = patch_model(trainable(model_type, device, torch.float16, 0.1)), long_batch(device)
    with half_products.through_fp32():
        (first, grads), (again, same_grads) = (step(model, scale=64, use_cache=False, **inputs) for _ in range(2))
        assert torch.equal(first.logits, again.logits) and not torch.equal(first.logits, model(**inputs).logits)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        checkpointed, its_grads = step(model, scale=64, **inputs)
    assert torch.equal(checkpointed.logits, first.logits) and its_grads.keys() == grads.keys()
    for name, grad in grads.items():
        assert torch.equal(same_grads[name], grad) or "shared" in name  # torch's embedding is not deterministic
        assert error(its_grads[name], grad) < 5e-3, name  # sums come in another order


def in_fp32(monkeypatch, model_type, device, **overrides):
    """The fused path on the reference."""
    monkeypatch.setattr(t5_attention, "_trains_on_kernel", lambda _: True)
    settings = {"attn_implementation": "eager", "decoder_start_token_id": 0, "dropout_rate": 0.0}
    stock = tiny(model_type, device, **settings, **overrides).train()
    return patch_model(copy.deepcopy(stock), cuda_graphs=False), stock


def cached_tensors(output):
    parts = caches.parts_of(modeling.cache_among(output))
    return [x for part in parts for layer in part.layers for x in (layer.keys, layer.values)]


@pytest.mark.parametrize("model_type", ["t5", "mt5"])
@pytest.mark.parametrize("trained", ["layer_norm", ".k.", "relative", "wi"])
def test_some_weights_frozen(monkeypatch, model_type, trained):
    ours, stock = in_fp32(monkeypatch, model_type, "cpu")
    for name, weight in (*ours.named_parameters(), *stock.named_parameters()):
        weight.requires_grad_(trained in name)
    assert_same_step(ours, stock)
    assert patch_report(ours).programs.served == 4


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_programs_fill_a_cache_that_decoding_can_go_on_with(monkeypatch, model_type):
    depth = {"num_layers": 3, "num_decoder_layers": 3} if model_type == "t5" else {"dropout": 0.0}
    models, found = in_fp32(monkeypatch, model_type, "cpu", **depth), []
    for model in models:
        inputs = {name: x for name, x in batch(model).items() if name in ("input_ids", "decoder_input_ids")}
        model(**inputs, use_cache=True)
        cache = modeling.cache_among(output := model(**inputs, use_cache=True))
        found.append([cached_tensors(output), dict(cache.is_updated)])
        if model is models[0]:
            assert (programs := patch_report(model).programs).served == programs.calls > 0
        inputs["decoder_input_ids"] = inputs["decoder_input_ids"][:, :3]
        found[-1].append(model(**inputs, past_key_values=cache, use_cache=True).logits)
    torch.testing.assert_close(*found, atol=2e-4, rtol=2e-4)


def test_gradients_accumulate_and_clip(monkeypatch, device):
    def gradients(model):
        for seed in range(2):
            torch.manual_seed(seed)
            model(**batch(model)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*map(gradients, in_fp32(monkeypatch, "mt5", device)), atol=2e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:fastpatch.*its gradient")
@pytest.mark.parametrize("use", ["the cache", "the gradient"])
def test_a_loss_that_uses(monkeypatch, device, use):
    def gradients(model):
        torch.manual_seed(1)
        output, weights = model(**batch(model), use_cache=True), list(model.parameters())
        if use == "the cache":
            terms = cached_tensors(output)
        else:
            terms = torch.autograd.grad(output.loss, weights, create_graph=True)
        found = torch.autograd.grad(sum(x.square().sum() for x in terms), weights, materialize_grads=True)
        return torch.cat([grad.flatten() for grad in found])

    with sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
        assert error(*map(gradients, in_fp32(monkeypatch, "mt5", device))) < 1e-4


@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_attention_dropout_applies(device, tables, model_type):
    """At a rate of 1, no random number matters."""
    stock = trainable(model_type, device, torch.bfloat16)
    for module in filter(t5_attention.is_attention, stock.modules()):
        module.dropout, module.config._attn_implementation = 1.0, "eager"
    ours = patch_model(copy.deepcopy(stock))
    tables.clear()
    assert error(logits(ours, padded=True), logits(stock, padded=True)) < 0.03 and tables
    assert error(logits(ours.eval(), padded=True), logits(stock, padded=True)) > 0.1


def test_lora_on_a_frozen_table(device, tables):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig("SEQ_2_SEQ_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    stock = trainable("t5", device, torch.bfloat16)
    ours = adapted(patch_model(copy.deepcopy(stock)))
    tables.clear()
    assert_as_accurate_a_step(ours, adapted(stock), **long_batch(device))
    assert tables


def test_training_after_a_first_call_in_inference_mode(device, tables):
    stock = trainable("t5", device, torch.bfloat16)
    ours = patch_model(copy.deepcopy(stock))
    with torch.inference_mode():
        logits(ours.eval())
    assert_as_accurate_a_step(ours.train(), stock)


def test_a_backward_hook_inside_a_block_fires(device, tables):
    model, seen = patch_model(trainable("t5", device, torch.bfloat16)), []
    model.encoder.block[1].layer[1].DenseReluDense.wo.register_full_backward_hook(lambda *_: seen.append(1))
    step(model)
    step(model.eval())
    assert len(seen) == 2


@pytest.mark.gpu
def test_the_kernels_that_train():
    model = patch_model(trainable("t5", "cuda", torch.bfloat16, 0.1), fused_loss=True)
    step(model, **long_batch("cuda"))  # The first step also checks the programs.
    with launched_kernels() as names:
        step(model, **long_batch("cuda"))
    assert (programs := patch_report(model).programs).served == programs.calls > 0, programs
    assert names.count("attention_backward_queries") == names.count("attention_backward_keys") >= 4
    assert (
        names.count("attention_backward_keys") + names.count("attention_backward_wgmma") == 6
    )  # the latter has no bias
    assert {"summarize_logits", "logit_gradient", "norm_backward"} <= set(names)


def summaries(tokenizer, seed):
    draw, words = random.Random(seed), (Path(__file__).parents[3] / "LICENSE").read_text(encoding="utf-8").split()
    starts = [draw.randrange(60) for _ in range(32)]
    texts = ["summarize: " + " ".join(words[start : start + draw.randrange(40, 100)]) for start in starts]
    targets = [" ".join(words[start + 10 : start + draw.randrange(30, 50)]) for start in starts]
    return tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_pretrained_t5s_gradients(autocast, record_property):
    """A few tokens make most of a batch's gradient, so its error is a matter of chance, and swings tenfold.

    So each weight's error is a mean over many batches. Single batches may differ from stock's as much as they do in
    the control, which is stock with eager attention.
    """
    name, dtype = pretrained("google-t5/t5-small"), torch.float32 if autocast else torch.bfloat16
    settings = {"dtype": dtype, "dropout_rate": 0.0, "use_kernels": False}
    stock, control = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation=kind, **settings).cuda().train()
        for kind in ("sdpa", "eager")
    )
    reference, models = copy.deepcopy(stock).float(), (patch_model(copy.deepcopy(stock)), control, stock)
    tokenizer, errors = transformers.AutoTokenizer.from_pretrained(name), []
    for seed in range(144):
        options = {"scale": 4, "decoder_input_ids": None, **summaries(tokenizer, seed).to(stock.device)}
        exact = step(reference, **options)[1]
        for grads in (step(model, autocast=autocast, **options)[1] for model in models):
            errors += [(grads[key] - x).norm() / x.norm() for key, x in exact.items()]
    ours, controls, stocks = torch.stack(errors).double().cpu().log().view(-1, len(models), len(exact)).unbind(1)
    for label, logs in (("ours", ours), ("the control", controls)):
        record_property(f"{label}, error ÷ stock's", [x.exp().item() for x in (logs - stocks).aminmax()])
    holds = ours.mean(0).exp() <= allowed_error(stocks.mean(0).exp(), autocast or dtype)
    assert not [key for key, is_within in zip(exact, holds.tolist(), strict=True) if not is_within]
    assert (ours - stocks).std() <= 1.25 * (controls - stocks).std()

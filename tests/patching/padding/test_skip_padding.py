"""Under skip_padding, real tokens get stock's states and gradients and padding gets zeros, whichever path has run."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import tiny_models
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.ops.attention import packed_tokens
from fastpatch.patching import sdpa
from fastpatch.patching.padding import context
from pass_cases import TRAINING_WARM_UP, WARM_UP, counts, packed_calls, ragged, text
from pass_cases import pair as any_pair
from support import assert_as_accurate, tiny
from tape import as_torchs


def pair(device, model_type="bert", head="", dtype=torch.float32, patch=None, **overrides):
    return any_pair(device, model_type, head, dtype, {"skip_padding": True} | (patch or {}), **overrides)


def assert_real_or_zero(ours, stock, inputs):
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(ours[real], stock[real], atol=1e-4, rtol=1e-4)
    assert not ours[~real].any()


@torch.no_grad()
def compare(ours, stock, inputs):
    """Gives the number of calls of layers that were packed."""
    before = packed_calls(ours)
    assert_real_or_zero(ours(**inputs)[0], stock(**inputs)[0], inputs)
    return packed_calls(ours) - before


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("bert", {}), ("roberta", {}), ("distilbert", {"dim": 128}), ("electra", {}),
     ("nomic_bert", {}), ("llama", {}), ("gemma3_text", {}), ("gemma3", {}), ("gpt2", {}),
     ("modernbert", {"local_attention": 16})],
)  # fmt: skip
def test_any_shape_and_either_side(device, model_type, overrides, cuda_graphs):
    ours, stock = pair(device, model_type, patch={"cuda_graphs": cuda_graphs}, **overrides)
    for lengths, side in ((24, 7, 1, 12), "right"), ((3, 40), "left"), ((2, 150, 31), "right"), ((30, 2), "right"):
        assert compare(ours, stock, ragged(device, lengths, side)) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_in_bf16_every_call_has_the_same_bits_and_is_as_accurate_as_stock(device, model_type, mode):
    (ours, stock), inputs = pair(device, model_type, dtype=torch.bfloat16), ragged(device, (60, 7, 20))
    with mode():
        ours(**ragged(device, (60, 59, 60)))  # A graph of this shape would be for any mask.
        first, *later = (ours(**inputs)[0] for _ in range(WARM_UP + 2))
        real, exact = inputs["attention_mask"].bool(), copy.deepcopy(stock).float()(**inputs)[0]
        assert_as_accurate(first[real], stock(**inputs)[0][real], exact[real], torch.bfloat16)
    assert all(torch.equal(x, first) for x in later) and packed_calls(ours) == 2 * (WARM_UP + 2)


@pytest.mark.parametrize("model_type", ["convbert", "deberta-v2", "lfm2", "recurrent_gemma"])
def test_layers_that_mix_tokens_keep_their_padding_and_give_zeros_too(device, model_type):
    assert compare(*pair(device, model_type), ragged(device, side="left")) == 0


def test_so_do_small_calls_that_replay_and_calls_with_little_padding(device, monkeypatch):
    ours, stock = pair(device)
    assert compare(ours, stock, ragged(device, (24, 22))) == 0
    monkeypatch.setattr(context, "LEAST_WORK", 2**33)
    assert not any(compare(ours, stock, ragged(device)) for _ in range(WARM_UP + 2)) and counts(ours).replayed


@torch.no_grad()
def test_so_does_a_compiled_model(device):
    (ours, stock), inputs = pair(device), ragged(device)
    assert_real_or_zero(torch.compile(ours, backend="eager")(**inputs)[0], stock(**inputs)[0], inputs)


@torch.no_grad()
def test_without_the_option_padding_has_stocks_states(device):
    (ours, stock), inputs = pair(device), ragged(device)
    torch.testing.assert_close(patch_model(ours)(**inputs)[0], stock(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert not packed_calls(ours)
    assert vars(unpatch_model(patch_model(ours, skip_padding=True, cuda_graphs=False))).keys() == vars(stock).keys()


@torch.no_grad()
@pytest.mark.parametrize("return_dict", [True, False])
def test_all_hidden_states_and_a_head(device, return_dict):
    (ours, stock), inputs = pair(device, head="ForMaskedLM"), ragged(device)
    results = [model(**inputs, output_hidden_states=True, return_dict=return_dict) for model in (ours, stock)]
    for states in zip(results[0][1], results[1][1], strict=True):
        assert_real_or_zero(*states, inputs)
    torch.testing.assert_close(results[0][0], stock.cls(results[0][1][-1]), atol=1e-4, rtol=1e-4)
    assert packed_calls(ours) == 2


def test_a_hook_between_layers_gets_padded_states_and_may_change_them(device):
    def steer(_module, _args, output):
        output.data += torch.arange(24, device=device)[:, None] / 24 * torch.arange(128, device=device) / 128

    ours, stock = pair(device)
    for model in ours, stock:
        model.encoder.layer[0].register_forward_hook(steer)
    assert compare(ours, stock, ragged(device)) == 2


def test_a_mask_that_shows_padding_to_real_tokens_keeps_it(device):
    def unmask(_module, _args, kwargs):
        kwargs["attention_mask"][:, :, 0, -1] = True

    ours, stock = pair(device, "llama")
    for model in ours, stock:
        model.layers[0].register_forward_pre_hook(unmask, with_kwargs=True)
    assert compare(ours, stock, ragged(device)) == 0


def test_unchanged_states_are_not_packed_again_and_changed_ones_are(device, monkeypatch):
    def take_tokens(x, index, *rest, original=packed_tokens.take_tokens):
        gathers.append(len(index) == 1)
        return original(x, index, *rest)

    def add_one(self, *args, original=torch.nn.Module.__call__, **kwargs):
        return original(self, *args, **kwargs).add_(torch.arange(128, device=device) / 128)

    (ours, stock), gathers = pair(device), []
    monkeypatch.setattr(packed_tokens, "take_tokens", take_tokens)
    assert compare(ours, stock, ragged(device)) == 2 and sum(gathers) == 1
    monkeypatch.setattr(type(stock.encoder.layer[0]), "__call__", as_torchs(add_one))
    assert compare(ours, stock, ragged(device)) == 2 and sum(gathers) == 3


@pytest.mark.parametrize(("mode", "packed"), [(torch.no_grad, 2), (torch.inference_mode, 0)])
def test_a_mask_that_changes_between_layers_is_read_again(device, mode, packed):
    def narrow(_module, _args, kwargs):
        kwargs["attention_mask"].triu_(-3)

    ours, stock = pair(device, "llama")
    for model in ours, stock:
        model.layers[1].register_forward_pre_hook(narrow, with_kwargs=True)
    with mode():
        assert compare(ours, stock, ragged(device)) == packed


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_its_cache_has_stocks_layout_and_can_be_continued(device, model_type):
    (ours, stock), inputs, logits = pair(device, model_type, "ForCausalLM"), ragged(device, side="left"), []
    later = text(device, 4, 3, padded=False)
    later["attention_mask"] = torch.cat([inputs["attention_mask"], later["attention_mask"]], 1)
    for model in ours, stock:
        cache = model(**inputs).past_key_values
        assert all(x.isfinite().all() for layer in cache.layers for x in (layer.keys, layer.values))
        logits.append(model(**later, past_key_values=cache).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert packed_calls(ours) == 2


@pytest.mark.parametrize(("model_type", "packed"), [("llama", 2), ("bart", 2), ("t5", 0)])
def test_generate(device, model_type, packed):
    stock, inputs = tiny(model_type, device), ragged(device, side="left" if model_type == "llama" else "right")
    ours, options = patch_model(copy.deepcopy(stock), skip_padding=True), {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(ours.generate(**inputs, **options), stock.generate(**inputs, **options))
    assert packed_calls(ours) == packed


@torch.no_grad()
def test_an_encoders_mask_says_nothing_of_the_decoders_states(device):
    (ours, stock), inputs = pair(device, "bart"), ragged(device)
    results = [model(**inputs, decoder_input_ids=inputs["input_ids"]) for model in (ours, stock)]
    torch.testing.assert_close(*(x.last_hidden_state for x in results), atol=1e-4, rtol=1e-4)
    assert_real_or_zero(*(x.encoder_last_hidden_state for x in results), inputs)


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_option(device, copy_of, cuda_graphs):
    ours, stock = pair(device, patch={"cuda_graphs": cuda_graphs})
    assert compare(copy_of(ours), stock, ragged(device)) == 2


def test_bad_input():
    with pytest.raises(TypeError, match="skip_padding"):
        patch_model(torch.nn.LayerNorm(4), skip_padding="yes")
    with pytest.raises(ValueError, match="skip_padding: expected a transformers model that takes text"):
        patch_model(torch.nn.LayerNorm(4), skip_padding=True)


def flattened(device, lengths=(9, 1, 140, 20)):
    texts = [{"input_ids": torch.randint(8, tiny_models.LAST_TOKEN, (n,)).tolist()} for n in lengths]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(texts)
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()} | {"use_cache": False}


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_texts_that_come_packed_take_the_same_path_without_the_option(device, model_type):
    (ours, stock), inputs = any_pair(device, model_type, "ForCausalLM"), flattened(device)
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)
    rows = {"input_ids": inputs["input_ids"].expand(2, -1), "position_ids": inputs["position_ids"], "use_cache": False}
    torch.testing.assert_close(ours(**rows).logits, stock(**rows).logits, atol=1e-4, rtol=1e-4)
    assert packed_calls(ours) == 4


@torch.no_grad()
def test_their_longest_length_needs_no_trace_of_its_own(device):
    ours, stock = any_pair(device, "llama", "ForCausalLM")
    for longest in range(10, 30):
        inputs = flattened(device, (3, longest))
        torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert packed_calls(ours) == 40


@pytest.fixture
def dtype(device, monkeypatch):
    """On a GPU our attention trains in half types alone. On the CPU its reference stands in for SDPA."""
    if device == "cpu":
        monkeypatch.setattr(sdpa, "_trains_on_kernel", as_torchs(lambda *_: True))
    return torch.float32 if device == "cpu" else torch.bfloat16


def gradients(model, *batches):
    """Of one backward pass over all the batches."""
    model.train().zero_grad()
    sum(model(**inputs).loss for inputs in batches).backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def labelled(inputs):
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "bert", "llama with LoRA"])
def test_gradients(device, dtype, model_type, checkpoints):
    overrides = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} if model_type == "bert" else {}
    stock = any_pair(device, model_type.split()[0], "ForMaskedLM" if overrides else "ForCausalLM", dtype, **overrides)[
        1
    ]
    if checkpoints:
        stock.gradient_checkpointing_enable(checkpoints)
    if "LoRA" in model_type:
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ours, exact = patch_model(copy.deepcopy(stock), skip_padding=True), copy.deepcopy(stock).double()
    batches = [labelled(ragged(device, lengths)) for lengths in ((40, 7, 2), (40, 39, 40), (5, 40, 20))]
    results = [gradients(model, *batches) for model in (ours, stock, exact)]
    assert_as_accurate(*results, precision=dtype)
    assert packed_calls(ours) == 4 and torch.equal(gradients(ours, *batches), results[0])


@pytest.mark.parametrize("checkpoints", [False, True])
def test_gradients_of_texts_that_come_packed_beside_one_that_fills_its_row(device, dtype, checkpoints):
    ours, stock = any_pair(device, "mistral", "ForCausalLM", dtype)
    if checkpoints:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    batches = flattened(device, (30, 20)), flattened(device, (50,))
    assert_as_accurate(*(gradients(model, *batches) for model in (ours, stock, copy.deepcopy(stock).double())))
    assert packed_calls(ours) == 2


@pytest.mark.parametrize(("is_reentrant", "packed"), [(False, 4), (True, 2)])
def test_a_checkpoint_draws_its_dropout_masks_again(device, dtype, is_reentrant, packed):
    ours, stock = pair(device, head="ForMaskedLM", dtype=dtype, attention_probs_dropout_prob=0.0)
    inputs = labelled(ragged(device))
    torch.manual_seed(0)
    with_masks_kept = gradients(ours, inputs)
    if is_reentrant:  # It keeps its padding, and so has stock's masks.
        torch.manual_seed(0)
        with_masks_kept = gradients(stock, inputs)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.manual_seed(0)
    assert (gradients(ours, inputs) - with_masks_kept).norm() <= 16 * torch.finfo(dtype).eps * with_masks_kept.norm()
    assert packed_calls(ours) == packed


def test_attention_draws_dropout_on_packed_texts(device, dtype, monkeypatch):
    if device == "cpu":  # A program must draw the masks of the layer as written.
        monkeypatch.setattr(sdpa, "_reaches_op", as_torchs(lambda *_: True))
    ours = pair(device, head="ForMaskedLM", dtype=dtype, attention_probs_dropout_prob=0.5, hidden_dropout_prob=0.0)[0]
    inputs, found = labelled(ragged(device)), []
    for seed, has_checkpoints in (0, False), (1, False), (0, True):
        if has_checkpoints:
            ours.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(seed)
        found.append(gradients(ours, inputs))
    is_close = [(x - found[0]).norm() <= torch.finfo(dtype).eps * found[0].norm() for x in found[1:]]
    assert is_close == [False, True] and packed_calls(ours) == 6


def test_small_training_steps_replay_with_their_zeros(device, monkeypatch):
    monkeypatch.setattr(context, "LEAST_WORK", 2**33)
    ours, stock = (model.train() for model in pair(device, "llama"))
    for _ in range(TRAINING_WARM_UP + 2):
        states = ours(**(inputs := ragged(device) | {"use_cache": False}))[0]
        assert_real_or_zero(states, stock(**inputs)[0], inputs)
        states.square().sum().backward()
    assert counts(ours, "training").replayed and not patch_report(ours).programs.packed

"""fused_loss=True against stock's loss and gradients."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tiny_models
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.ops.loss import chunked_loss
from steps import assert_same_step, batch, step
from support import assert_as_accurate, logits, tiny


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Several chunks of the tokens, the last one short."""
    monkeypatch.setattr(chunked_loss, "CHUNK_VALUES", 1)
    monkeypatch.setattr(chunked_loss, "ALIGNMENT", 11)


def pair(model_type="llama", device="cpu", dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **overrides).train()
    return patch_model(copy.deepcopy(stock), kinds=[], fused_loss=True), stock


def obstacle(model):
    return next((entry.reason for entry in patch_report(model).skipped if entry.kind == "loss"), None)


def assert_fused(ours, stock, **options):
    assert assert_same_step(ours, stock, **options).logits is None
    assert obstacle(ours) is None


def assert_stands_down(ours, stock, reason, **options):
    assert type(assert_same_step(ours, stock, **options).logits) is torch.Tensor
    assert reason in obstacle(ours)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("mixtral", {"output_router_logits": True}),
        *[(model_type, {}) for model_type in ("t5", "mt5", "bart", "gpt2", "phi", "bert", "gemma3")],
    ],
    ids=str,
)
def test_families(device, model_type, overrides):
    ours, stock = pair(model_type, device, **overrides)
    if model_type == "bart":
        ours.final_logits_bias.copy_(stock.final_logits_bias.normal_())
    assert_fused(ours, stock)


@pytest.mark.parametrize("model_type", ["gemma2", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types_keep_their_accuracy(device, model_type, dtype, autocast):
    ours, stock = pair(model_type, device, torch.float32 if autocast else dtype)
    for module in (*ours.modules(), *stock.modules()):
        module.training = module in (ours, stock)  # no dropout
    exact = step(copy.deepcopy(stock).float(), scale=64)
    ours, stock = (step(model, autocast=dtype if autocast else None, scale=64) for model in (ours, stock))
    assert ours[0].logits is None
    assert_as_accurate(ours[0].loss, stock[0].loss, exact[0].loss, dtype)
    for name in (name for name, grad in stock[1].items() if grad.numel() >= 4096):
        assert_as_accurate(ours[1][name], stock[1][name], exact[1][name], dtype)


def test_the_options_of_transformers_loss(device):
    ours, stock = pair(device=device)
    labels = batch(stock)["labels"]
    assert_fused(ours, stock, num_items_in_batch=torch.tensor(7))
    assert_fused(ours, stock, shift_labels=labels.flip(1))
    assert_fused(ours, stock, labels=labels.clamp(min=3), ignore_index=3)
    assert_fused(ours, stock, labels=labels[:, -4:], logits_to_keep=4)


def test_a_batch_with_no_label(device):
    ours, stock = pair(device=device)
    labels = torch.full((2, 16), -100, device=device)
    assert_fused(ours, stock, labels=labels)
    assert_fused(ours, stock, labels=labels, num_items_in_batch=5)


@pytest.mark.parametrize("label", [-1, tiny_models.VOCAB])
def test_a_label_outside_the_vocabulary(device, label):
    ours, stock = pair(device=device)
    with pytest.raises(IndexError, match=f"labels: expected -100 or a token from 0 to 255, got {label}"):
        ours(**batch(ours) | {"labels": torch.full((2, 16), label, device=device)})
    assert_fused(ours, stock)


def test_no_tensor_holds_all_the_logits(device):
    class Widest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    found = []
    for model in pair(device=device, vocab_size=4096):
        sizes, saved = [], {}
        with Widest(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            step(model, rows=32)
        found.append((max(sizes), sum(saved.values())))
    values = 32 * 16 * 4096
    assert found[0][0] <= values / 4 < values <= found[1][0]
    assert found[0][1] < found[1][1] - 2 * values


def test_only_training_with_labels_loses_the_logits(device):
    ours, stock = pair(device=device)
    assert torch.equal(logits(ours), logits(stock))
    inputs = batch(ours)
    loss, none, *_ = ours(inputs["input_ids"], None, None, None, None, inputs["labels"], return_dict=False)
    assert none is None
    torch.testing.assert_close(loss, stock(inputs["input_ids"], labels=inputs["labels"]).loss)
    assert torch.equal(ours.eval()(**inputs).logits, stock.eval()(**inputs).logits)


def plain(x, y, **options):
    return F.cross_entropy(x.reshape(-1, x.size(-1)), y.reshape(-1), **options)


def changed_under_a_view(x, y):
    view, doubled = x[:, 1:], x * 2
    x[..., 9] = 5.0
    return plain(view, y[:, 1:]) + plain(doubled, y)


def read_without_a_gradient(x, y):
    with torch.no_grad():
        frozen = x / 2
    return plain(x, y) + plain(frozen, y)


FOLLOWED = {
    "banned tokens": lambda x, y: plain(x + (torch.arange(256, device=x.device) < 192).log(), y.clamp(max=191)),
    "shifted": lambda x, y: plain(x[..., :-1, :].contiguous(), y[..., 1:]),
    "capped": lambda x, y: plain(2 * (x / 2).tanh().to(torch.float64), y).float(),
    "two losses": lambda x, y: plain(x, y) + plain(x * 0.5, y.flip(1), reduction="sum") / 30,
    "column weights": lambda x, y: plain(x * torch.linspace(0, 2, 256, device=x.device), y),
}
NOT_FOLLOWED = {
    "smoothed": lambda x, y: plain(x, y, label_smoothing=0.1),
    "class weights": lambda x, y: plain(x, y, weight=torch.linspace(1, 2, 256, device=x.device)),
    "per token": lambda x, y: plain(x, y, reduction="none").square().mean(),
    "fewer columns": lambda x, y: plain(x[..., :210], y),
    "fewer columns, by position": lambda x, y: plain(x[:, :, :210], y),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "z-loss": lambda x, y: plain(x, y) + x.logsumexp(-1).square().mean() / 10,
    "compared": lambda x, y: plain(x, y) + (x == x.max()).sum() + (x != 0).all(),
    "changed under a view": changed_under_a_view,
    "read without a gradient": read_without_a_gradient,
}


@pytest.mark.filterwarnings("ignore:fastpatch.*torch.float64")
@pytest.mark.parametrize("name", [*FOLLOWED, *NOT_FOLLOWED])
def test_a_loss_function_of_the_users(device, name):
    ours, stock = pair(device=device)
    for model in (ours, stock):
        model.loss_function = lambda logits, labels, **_: (FOLLOWED | NOT_FOLLOWED)[name](logits, labels)
    assert_fused(ours, stock) if name in FOLLOWED else assert_stands_down(ours, stock, "needed its logits whole")


def test_a_quantised_or_replaced_output_layer():
    from bitsandbytes.nn import Linear4bit

    ours, stock = pair()
    for model in (ours, stock):
        torch.manual_seed(0)
        model.lm_head = Linear4bit(128, tiny_models.VOCAB, quant_type="nf4").to("cpu")
    assert_stands_down(patch_model(ours, fused_loss=True), stock, "not a plain linear layer")

    ours, stock = pair()
    for model in (ours, stock):
        torch.manual_seed(0)
        model.resize_token_embeddings(300, mean_resizing=False)
    assert assert_same_step(ours, stock).logits is not None
    assert_fused(patch_model(ours, fused_loss=True), stock)


def test_a_custom_autograd_function_is_refused():
    class Mean(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.mean())

    ours, _ = pair()
    ours.loss_function = lambda logits, **_: Mean.apply(logits)
    with pytest.raises(RuntimeError, match=r"fused_loss: .* custom autograd\.Function"):
        step(ours)


@pytest.mark.parametrize(("model_type", "name"), [("llama", "lm_head"), ("bert", "cls")])
def test_a_hook_sees_real_logits(model_type, name):
    (ours, stock), seen = pair(model_type), []
    handle = ours.get_submodule(name).register_forward_hook(lambda _, args, out: seen.append(type(out)))
    assert_stands_down(ours, stock, "has a hook")
    assert seen == [torch.Tensor]
    handle.remove()
    assert_fused(ours, stock)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("head", ["frozen", "saved", "adapted"])
def test_lora(device, patch_first, head):
    def adapted(model):
        torch.manual_seed(0)
        targets, saved = ["v_proj"] + ["lm_head"] * (head == "adapted"), ["lm_head"] * (head == "saved")
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, modules_to_save=saved, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    ours, stock = pair(device=device)
    ours = adapted(ours) if patch_first else patch_model(adapted(unpatch_model(ours)), fused_loss=True)
    output = assert_same_step(ours, adapted(stock))
    assert (output.logits is None) == (head != "adapted")
    assert any(entry.kind == "loss" for entry in patch_report(ours).patched) == (head != "adapted")


def replica(model):
    """As DataParallel makes one, but of a single module."""
    copied = model._replicate_for_data_parallel()
    copied._modules = copy.deepcopy(model._modules)
    return copied


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replica])
def test_a_copy_trains_its_own_weights(duplicate):
    ours, stock = pair()
    assert_fused(duplicate(ours), stock)
    assert all(parameter.grad is None for parameter in ours.parameters())


@pytest.mark.parametrize("wrap", ["never", "before", "after"])
def test_unpatching(wrap):
    ours, stock = (tiny("llama").train() for _ in range(2))
    if wrap == "before":
        accelerate.hooks.add_hook_to_module(ours, accelerate.hooks.ModelHook())
    patch_model(patch_model(ours, fused_loss=True), fused_loss=True)
    if wrap == "after":
        accelerate.hooks.add_hook_to_module(ours, accelerate.hooks.ModelHook())
    assert_fused(ours, stock)
    assert torch.equal(step(unpatch_model(ours))[0].logits, step(stock)[0].logits)
    assert vars(ours).keys() - vars(stock).keys() == (
        set() if wrap == "never" else {"forward", "_old_forward", "_hf_hook"}
    )
    assert type(ours.lm_head) is torch.nn.Linear


def test_a_compiled_model_keeps_stocks_loss():
    ours, stock = pair()
    torch.compiler.reset()
    assert assert_same_step(torch.compile(ours, fullgraph=True, backend="eager"), stock).logits is not None


def test_bad_options():
    encoder = transformers.T5EncoderModel(tiny("t5").config)
    with pytest.raises(ValueError, match=r"fused_loss: expected a model that takes labels .* got a T5EncoderModel"):
        patch_model(encoder, fused_loss=True)
    with pytest.raises(TypeError, match="fused_loss: expected True or False, got 'yes'"):
        patch_model(encoder, fused_loss="yes")
    assert not patch_report(encoder).patched

"""What encoders get: the add in their layer norms, and our attention."""

import collections
import contextlib
import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastpatch import patch_model, patch_report
from fastpatch.compat import modeling
from fastpatch.ops.attention.flash import attention_op
from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.patching import sdpa
from pass_cases import WARM_UP, without_dropout
from support import assert_as_accurate, launched_kernels

WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = SIZES | {"vocab_size": 99, "pad_token_id": 1}
PAIRED = {"d_model": 128, "vocab_size": 99, "pad_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
}
POST_NORM = {"norm of sum": 4, "attention": 2}
ENCODERS = {  # with the fusions in two layers
    "bert": (TEXT, POST_NORM),
    "roberta": (TEXT, POST_NORM),
    "distilbert": ({"dim": 128, "n_layers": 2, "n_heads": 2, "hidden_dim": 64, "vocab_size": 99}, POST_NORM),
    "mpnet": (TEXT, {"norm of sum": 4}),
    "bart": (PAIRED, POST_NORM),
    "modernbert": (TEXT | {"local_attention": 16}, {"add, norm": 2, "attention": 2, "gate": 2, "rope": 2}),
    "vit": (SIZES | {"image_size": 28, "patch_size": 4}, {"add, norm": 2}),
    "whisper": (PAIRED | {"max_source_positions": 50}, {"add, norm": 2}),
}


def encoder(model_type, device="cpu", dtype=torch.float32):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **ENCODERS[model_type][0]))
    model = model.encoder if model.config.is_encoder_decoder else model
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (0.25 if weight.dim() == 1 else weight[0].numel() ** -0.5)
    return model.to(device, dtype).eval()


def inputs_for(model):
    noise, name = torch.Generator().manual_seed(0), model.main_input_name
    if model.config.model_type == "whisper" or name == "pixel_values":
        name, shape = (name, (3, 28, 28)) if name == "pixel_values" else ("input_features", (80, 100))
        return {name: torch.randn(3, *shape, generator=noise).bfloat16().to(model.device, model.dtype)}
    mask = torch.arange(50) < torch.tensor([[50], [45], [43]])
    tokens = torch.randint(5, 99, (3, 50), generator=noise)
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def states(model, **options):
    return model(**inputs_for(model) | options).last_hidden_state


class Recording(Interceptor):
    """Stands for a graph's capture, and counts our attention with a mask. Without one, it is only Hopper's."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is attention_op and args[3] is not None:
            self.counts["attention"] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("model_type", ENCODERS)
@torch.no_grad()
def test_a_call_gets_all_that_apply(device, fused, model_type):
    stock = encoder(model_type, device, torch.bfloat16)
    ours = patch_model(copy.deepcopy(stock), cuda_graphs=False)
    with Recording() as recording:
        states(ours)
    assert fused.of(lambda: states(ours)) | recording.counts == ENCODERS[model_type][1]
    assert_as_accurate(states(ours), states(stock), states(copy.deepcopy(stock).float()))


@pytest.mark.parametrize("model_type", ["bert", "bart", "vit"])
@pytest.mark.parametrize("autocast", [False, True])
def test_training_gives_stocks_gradients(device, model_type, autocast):
    stock = without_dropout(encoder(model_type, device).train())
    results = []
    for model in (patch_model(copy.deepcopy(stock), cuda_graphs=False), stock):
        torch.manual_seed(0)
        # cuDNN would plan for two seconds.
        backends = contextlib.nullcontext() if model is not stock else sdpa_kernel(WITHOUT_CUDNN)
        with torch.autocast(device, torch.bfloat16, enabled=autocast), backends:
            (out := states(model)).sin().sum().backward()
        results.append([out, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])])
    for ours, expected in zip(*results, strict=True):
        assert ours.dtype == expected.dtype
        assert (ours - expected).norm() <= (0.03 if autocast else 1e-5) * expected.norm()


@pytest.mark.gpu
@torch.no_grad()
def test_a_large_call_launches_the_kernels():
    stock = encoder("bert", "cuda", torch.bfloat16)
    ours, tokens = patch_model(copy.deepcopy(stock), cuda_graphs=False), torch.randint(5, 99, (4096, 256)).cuda()
    inputs = {"input_ids": tokens, "attention_mask": tokens > 20}
    states(ours, **inputs)  # A first call runs one layer several times, to trace it.
    with launched_kernels() as names:
        result = states(ours, **inputs)
    assert (names.count("norm"), names.count("pack_mask")) == (5, 2)
    assert_as_accurate(result, states(stock, **inputs), states(stock.float(), **inputs))


@pytest.mark.usefixtures("replay_on_cpu")
@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@torch.no_grad()
def test_a_replay_follows_a_new_mask(device, model_type):
    stock = encoder(model_type, device, torch.bfloat16)
    ours, exact = patch_model(copy.deepcopy(stock), cuda_graphs="forward"), copy.deepcopy(stock).float()
    for _ in range(WARM_UP + 3):
        mask = torch.rand(3, 50, device=device) < 0.7
        assert_as_accurate(*(states(model, attention_mask=mask)[mask] for model in (ours, stock, exact)))
    assert patch_report(ours).replays["forward"].replayed


@torch.no_grad()
def test_a_model_that_shares_the_config_stays_stock_and_a_pickle_stays_patched(fused):
    ours = encoder("bert")
    other = type(ours)(ours.config).eval()
    ours = patch_model(ours, cuda_graphs=False)
    for model, expected in ((other, {}), (pickle.loads(pickle.dumps(ours)), {"norm of sum": 4})):
        assert fused.of(lambda model=model: states(model)) == expected


@torch.no_grad()
def test_a_hooked_norm_sees_its_sum_and_eager_attention_stays(device, fused):
    stock = encoder("bert", device)
    ours, seen = patch_model(copy.deepcopy(stock), cuda_graphs=False), []
    for model in (ours, stock):
        model.set_attn_implementation("eager")
        model.encoder.layer[0].output.LayerNorm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    result = states(ours)
    assert "it uses eager, not sdpa" in str(patch_report(ours))
    torch.testing.assert_close(result, states(stock), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)
    assert fused.of(lambda: states(ours)) == {"norm of sum": 2}


class Output(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.dense, self.norm, self.body = nn.Linear(64, 64), nn.LayerNorm(64), body
        nn.init.normal_(self.norm.bias)

    def forward(self, x, skipped):
        return self.body(self, self.dense(x), skipped)


def reading_the_sum_on_long_input(m, x, skipped):
    out = m.norm(total := x + skipped)
    return out * total if x.shape[1] > 10 else out


@pytest.mark.parametrize(
    ("body", "fusion"),
    [
        (lambda m, x, skipped: m.norm(skipped + x), "norm of sum"),
        (reading_the_sum_on_long_input, "add, norm"),
        (lambda m, x, skipped: m.norm(total := x + skipped) * total, "add, norm"),
        (lambda m, x, skipped: m.norm(x + 2 * skipped), "norm of sum"),
        (lambda m, x, skipped: m.norm(x + skipped.detach()), "norm of sum"),
        (lambda m, x, skipped: m.norm(x) + skipped, None),
        (lambda m, x, skipped: m.norm(x.add_(skipped)), None),
    ],
)
def test_outputs_that_only_look_like_berts(device, fused, body, fusion):
    stock, (x, skipped) = Output(body).to(device).eval(), torch.randn(2, 2, 20, 64, device=device)
    ours = patch_model(copy.deepcopy(stock))
    with torch.no_grad():
        results = ours(x, skipped), ours(x, skipped=skipped), ours(skipped=skipped, x=x)
        assert fused.of(lambda: ours(x, skipped)) == ({fusion: 1} if fusion else {})
    torch.testing.assert_close(results, (stock(x, skipped),) * 3, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours(x, skipped[0]), stock(x, skipped[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "is_taken"),
    [
        ((2, 1, 40, 70), torch.bool, {}, True),
        ((1, 1, 40, 70), torch.bool, {"scaling": 0.3, "is_causal": True}, True),
        ((2, 1, 1, 70), torch.bool, {}, True),
        ((2, 4, 40, 70), torch.bool, {}, False),
        ((2, 1, 40, 1), torch.bool, {}, False),
        ((40, 70), torch.bool, {}, False),
        ((2, 1, 40, 70), torch.float16, {}, False),
        ((2, 1, 40, 70), torch.bool, {"dropout": 0.5}, False),
    ],
)
def test_which_calls_leave_sdpa(device, shape, dtype, options, is_taken):
    module, (q, k, v) = nn.Module(), (torch.randn(2, *x, 32, device=device).half() for x in [(4, 40), (2, 70), (2, 70)])
    module.num_key_value_groups, mask = 2, (torch.rand(shape, device=device) < 0.6).to(dtype)
    with Recording() as recording, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = []
        for function in (sdpa.sdpa_or_kernel, modeling.stock_sdpa()):
            torch.manual_seed(0)
            results.append(function(module, q, k, v, mask, **options)[0])
    assert recording.counts["attention"] == is_taken
    torch.testing.assert_close(*results, atol=3e-3, rtol=3e-3)

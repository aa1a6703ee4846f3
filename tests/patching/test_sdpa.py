"""No call of a patched model waits for cuDNN to plan a shape."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import steps
from fastpatch import patch_model, patch_report
from pass_cases import pair, text
from support import assert_as_accurate, launched_kernels, tiny, torch_operators

BACKWARD_KERNELS = {"attention_backward_keys", "attention_backward_wgmma"}


def assert_without_cudnn(names):
    assert not any("cudnn_attention" in name for name in names)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "deepseek_v3", "bart", "t5", "falcon"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_and_generating(model_type, checkpointing):
    model = patch_model(tiny(model_type, "cuda", torch.bfloat16))
    if checkpointing:
        model.gradient_checkpointing_enable()
    with torch_operators() as names:
        for mask in {}, {"attention_mask": None}:
            steps.step(model.train(), **mask)
            with torch.no_grad():
                model.eval()(**steps.batch(model) | mask)
        for padded in True, False:
            model.generate(**text("cuda", padded=padded), max_new_tokens=4, min_new_tokens=4)
    assert_without_cudnn(names)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "head"), [("bert", "ForMaskedLM"), ("llama", "ForCausalLM")])
def test_padded_training_under_autocast_runs_on_our_kernel(model_type, head):
    ours, stock = pair("cuda", model_type, head, attention_probs_dropout_prob=0.0)
    with launched_kernels() as names:
        steps.assert_as_accurate_a_step(ours, stock, torch.bfloat16)
    assert BACKWARD_KERNELS & set(names)
    with launched_kernels() as names, sdpa_kernel(SDPBackend.MATH):
        steps.step(ours, autocast=torch.bfloat16)
    assert not BACKWARD_KERNELS & set(names)


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_dropout_trains_on_our_kernel_and_repeats_under_checkpointing(padded, autocast):
    inputs, found = text("cuda", padded=padded), []
    stock = pair("cuda", "bert", attention_probs_dropout_prob=0.3, hidden_dropout_prob=0.0)[1]
    for reentrant in None, False, True:
        model = patch_model(copy.deepcopy(stock).train(), cuda_graphs=False)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for seed in 1, 2, 1:
            model.zero_grad()
            torch.manual_seed(seed)
            with torch_operators() as names:
                with torch.autocast("cuda", autocast):
                    states = model(**inputs)[0]
                states[inputs["attention_mask"].bool()].sin().sum().backward()
            assert not any("scaled_dot_product" in name for name in names)
            found.append((seed, model.encoder.layer[0].attention.self.value.weight.grad))
    for seed, grad in found:
        assert ((grad - found[0][1]).norm() < 0.02 * grad.norm()) == (seed == 1)


class Direct(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True)


def test_a_module_that_calls_sdpa_itself(device):
    x, stock = torch.randn(2, 4, 33, 64, device=device).bfloat16(), Direct()
    ours = patch_model(copy.deepcopy(stock))
    with torch_operators() as names:
        result = ours(x)
    assert_without_cudnn(names)
    assert [entry.kind for entry in patch_report(ours).patched] == ["attention"]
    assert_as_accurate(result, stock(x), stock(x.double()))

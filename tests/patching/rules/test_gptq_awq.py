"""GPTQ and AWQ, as from_pretrained loads them with gptqmodel. No environment of CI has that package."""

import copy
import io
import json

import peft
import pytest
import torch
import transformers
from checkpoints import BF16, load
from quantised import layers_of

from calls import forced, prompts
from fastpatch import patch_model, patch_report, unpatch_model, verify
from support import assert_as_accurate, logits, tiny

pytest.importorskip("gptqmodel")
pytestmark = [pytest.mark.usefixtures("replay_on_cpu"), pytest.mark.filterwarnings("ignore:You passed `quantization")]
GROUP = 64
BACKENDS = {"gptq": "gptq_torch", "awq": "torch_awq"}


def write(folder, method, is_shuffled=False):
    """Packs weights that lie on a grid with gptqmodel's own code. Returns the plain model in fp32."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    exact, model = tiny("qwen2", dtype=BF16).float(), tiny("qwen2", dtype=BF16)
    for name, plain in layers_of(exact):
        outputs, inputs = plain.weight.shape
        groups = ((torch.randperm if is_shuffled else torch.arange)(inputs) // GROUP).int()
        scales, zeros = 2.0 ** torch.randint(-8, -6, (outputs, inputs // GROUP)), torch.randint(5, 11, (outputs, 3))
        zeros = zeros[:, : inputs // GROUP].float()
        plain.weight.data = (torch.randint(16, (outputs, inputs)) - zeros[:, groups]) * scales[:, groups]
        options = {"bias": plain.bias is not None, "register_buffers": True}
        layer = (TorchLinear if method == "gptq" else AwqTorchLinear)(
            4, GROUP, False, False, inputs, outputs, **options
        )
        layer.pack(plain, scales, zeros, groups)
        model.set_submodule(name, layer)
    model.save_pretrained(folder)
    settings = {"quant_method": method, "bits": 4, "group_size": GROUP, "sym": False, "desc_act": is_shuffled}
    settings |= {"checkpoint_format": "gptq_v2"} if method == "gptq" else {"version": "gemm", "zero_point": True}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return exact


def loaded(folder, method, device="cpu"):
    config = transformers.GPTQConfig if method == "gptq" else transformers.AwqConfig
    return load(folder, device, quantization_config=config(4, backend=BACKENDS[method]))


def assert_equal_states(model, expected):
    state = model.state_dict()
    assert state.keys() == expected.keys() and all(torch.equal(state[x].cpu(), expected[x].cpu()) for x in expected)


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):  # gptqmodel compiles its dequantisation
        yield


@pytest.mark.parametrize("method", BACKENDS)
def test_prompts_and_steps_read_the_packed_weights(device, method, tmp_path):
    exact = write(tmp_path, method).to(device)
    models = ours, _, _ = patch_model(loaded(tmp_path, method, device)), loaded(tmp_path, method, device), exact
    assert_as_accurate(*map(logits, models))
    inputs, tokens = prompts(ours), torch.randint(10, 90, (2, 22), device=device)
    assert_as_accurate(*(forced(model, tokens, **inputs) for model in models), BF16)
    report = patch_report(ours)
    assert sum("FastQuantizedLinear" in x.reason for x in report.patched) == 14 and not report.skipped
    assert report.replayed and report.programs.served and not report.programs.refused
    assert verify(ours, inputs).passed
    adapted = peft.get_peft_model(ours, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted(tokens, labels=tokens).loss.backward()
    assert all(x.grad.abs().sum() > 0 for x in adapted.parameters() if x.requires_grad)


@pytest.mark.parametrize("method", BACKENDS)
def test_all_but_our_kernels_see_stocks_buffers(method, tmp_path):
    write(tmp_path, method)
    model = loaded(tmp_path, method)
    stock, state = logits(model), copy.deepcopy(model.state_dict())
    expected = logits(patch_model(patch_model(model)))
    assert_equal_states(model, state)
    model.load_state_dict(state)
    assert torch.equal(logits(model), expected) and torch.equal(logits(copy.deepcopy(model)), expected)
    if method == "awq":  # Stock's GPTQ layers hold a compiled function, and cannot be pickled.
        torch.save(model, pickled := io.BytesIO())
        assert torch.equal(logits(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)), expected)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(3, 128, dtype=torch.float64)
    by_stock = layer(x)  # We take no fp64.
    assert not patch_report(model).skipped
    assert_equal_states(unpatch_model(model), state)
    assert torch.equal(logits(model), stock) and torch.equal(layer(x), by_stock)
    assert all(x.is_contiguous() for x in model.buffers())


def test_an_order_of_activations_or_another_backend_stays_stock(tmp_path):
    exact = write(tmp_path, "gptq", is_shuffled=True)
    ours = patch_model(loaded(tmp_path, "gptq"))
    assert ["(desc_act)" in entry.reason for entry in patch_report(ours).skipped] == [True] * 14
    assert_as_accurate(logits(ours), logits(loaded(tmp_path, "gptq")), logits(exact))
    assert "torch backend" in patch_report(patch_model(load(tmp_path))).skipped[0].reason

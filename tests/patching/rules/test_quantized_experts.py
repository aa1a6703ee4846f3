"""Checkpoints with quantised experts, as from_pretrained leaves them, against its own dequantisation of them."""

import copy
import json

import pytest
import quantized_experts
import torch
import transformers
from quantized_experts import Hopper, Strided
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, hub_kernels, mxfp4
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import tiny_models
from calls import forced, kernels_of_a_step, prompts
from fastpatch import patch_model, patch_report, unpatch_model, verify
from fastpatch.compat import packed_experts
from fastpatch.compat.formats import self_contained
from fastpatch.ops.linear.experts import Products
from fastpatch.patching.rules import experts
from support import allowed_error, assert_as_accurate, logits, tiny
from tape import as_torchs

DENSE = [".*self_attn", ".*router", "lm_head"]


def replace_experts(quantizer, model, **_):
    mxfp4.replace_with_mxfp4_linear(model, quantizer.quantization_config)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Loads as on a GPU with the hub's kernels, none of which can run. The CPU runs the ops' references."""
    monkeypatch.setattr(experts, "has_kernel_at", as_torchs(lambda _: True))
    monkeypatch.setattr(finegrained_fp8, "lazy_load_kernel", lambda *_, **__: pytest.fail("it asked the hub"))
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    if not torch.cuda.is_available():  # where transformers 5.17 would dequantise
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        monkeypatch.setattr(Mxfp4HfQuantizer, "_process_model_before_weight_loading", replace_experts)


def checkpoint(folder, model, quantization, quantize):
    """`quantize` gives the tensors that replace each of the experts' weights."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
        tensors |= quantize(name, tensors.pop(name))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def in_fp8(name, weight):
    scales = (torch.rand(weight.shape[0] // 32, weight.shape[1] // 32) + 0.5) / 2000
    values = (torch.randn(weight.shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}


def in_mxfp4(name, weight):
    count, inputs, outputs = weight.shape
    scales = torch.randint(119, 123, (count, outputs, inputs // 32), dtype=torch.uint8)
    return {f"{name}_blocks": torch.randint(256, (*scales.shape, 16), dtype=torch.uint8), f"{name}_scales": scales}


@pytest.fixture
def load(tmp_path, monkeypatch, device):
    def load(kind, *, dequantize=False):
        if kind != "fp8" and device == "cpu" and torch.cuda.is_available():
            pytest.skip("transformers moves MXFP4 experts to the GPU")
        torch.manual_seed(0)
        if kind == "fp8":
            model, quantize = tiny("qwen3_moe", dtype=torch.bfloat16, moe_intermediate_size=64), in_fp8
            config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32), modules_to_not_convert=DENSE)
        else:
            model, quantize = tiny("gpt_oss", dtype=torch.bfloat16, intermediate_size=64), in_mxfp4
            config = transformers.Mxfp4Config(modules_to_not_convert=DENSE)
            monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: quantized_experts.hub_package(kind))
            monkeypatch.setattr(mxfp4, "triton_kernels_hub", None, raising=False)
            for name, x in model.named_parameters():
                if "experts" in name or "router" in name:
                    x.data.normal_(std=0.1)
        checkpoint(tmp_path / "packed", model, config.to_dict(), quantize)
        config.dequantize = dequantize
        options = {"dtype": torch.bfloat16, "quantization_config": config, "device_map": device, "use_kernels": False}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", **options)

    return load


kinds = pytest.mark.parametrize("kind", ["fp8", Hopper, Strided])


def widened(model):
    return torch.nn.Module.float(copy.deepcopy(model))


def assert_close_in_median(*results):
    """Any rounding sends the odd token to another expert."""
    *rounded, exact = results
    ours, stock = ((x - exact).norm(dim=-1).median() / exact.norm(dim=-1).median() for x in rounded)
    assert ours <= allowed_error(stock, torch.bfloat16)


def block_of(model):
    return next(filter(packed_experts.is_packed, model.modules()))


@pytest.mark.usefixtures("replay_on_cpu")
@kinds
def test_prompts_and_replayed_steps(load, device, kind, monkeypatch):
    ours, stock = patch_model(load(kind)), load(kind, dequantize=True)
    load(kind)  # Another load wraps the forward of the class once more.
    launches, run = [], Products.run
    monkeypatch.setattr(Products, "run", as_torchs(lambda launch: (launches.append(launch), run(launch))))
    inputs, tokens = prompts(stock, rows=8), torch.randint(10, 90, (8, 21), device=device)
    results = [forced(x, tokens, **inputs) for x in (ours, stock, widened(stock))]
    assert_close_in_median(*(x[:1] for x in results))
    assert_close_in_median(*(x[1:] for x in results))
    report = patch_report(ours)
    assert report.replayed, report.replay_reason
    assert sum("FastPackedExperts" in entry.reason for entry in report.patched) == len(ours.model.layers)
    assert not any(entry.kind == "experts" for entry in report.left_stock)
    assert any(x.gated is not None and x.upcoming is not None for x in launches)
    assert any(x.total is not None and x.reads_early for x in launches)
    if device == "cuda":
        names = kernels_of_a_step(ours)
        assert names.count("experts") == 2 * names.count("routing") > 0


@pytest.mark.parametrize("kind", ["fp8", Hopper])
def test_gradients_pass_through(load, kind):
    def gradient(model):
        model(**tiny_models.inputs(model, padded=False)).logits.float().square().mean().backward()
        return model.get_input_embeddings().weight.grad[model.get_input_embeddings().weight.grad.any(1)]

    stock = load(kind, dequantize=True)
    exact = widened(stock)
    assert_close_in_median(gradient(patch_model(load(kind))), gradient(stock), gradient(exact))


@pytest.mark.parametrize("kind", ["fp8", Hopper])
def test_verify_compares_with_the_dequantised_model(load, kind):
    model, stock = load(kind), load(kind, dequantize=True)
    assert_close_in_median(logits(self_contained(model)), logits(stock), logits(widened(stock)))
    assert verify(patch_model(model), tiny_models.inputs(model, padded=False)).passed


@pytest.mark.parametrize("kind", ["fp8", Hopper])
def test_saving_and_unpatching_give_stock(load, kind, tmp_path):
    model = load(kind)
    if kind != "fp8" and hasattr(mxfp4, "mlp_forward"):  # transformers 5.17 can save only at gpt-oss's own width.
        model.save_pretrained = lambda folder: None
    before = [(type(x), dict(vars(x))) for x in model.modules()]
    model.save_pretrained(tmp_path / "stock")
    logits(patch_model(model))
    model.save_pretrained(tmp_path / "ours")
    for saved in (tmp_path / "stock").glob("*.safetensors"):
        assert saved.read_bytes() == (tmp_path / "ours" / saved.name).read_bytes()
    for (cls, state), module in zip(before, unpatch_model(model).modules(), strict=True):
        assert (cls, state.keys(), state.get("forward")) == (
            type(module),
            vars(module).keys(),
            vars(module).get("forward"),
        )


class Reversed(Hopper):
    def unswizzle_data(self, data):
        return super().unswizzle_data(data).flip(-1)


class Padded(Strided):
    def swizzle_data(self, data):
        return torch.nn.functional.pad(data.mT, (0, 16)).mT


@pytest.mark.parametrize("layout", [Reversed, Padded])
def test_an_unknown_layout_stays_stock(load, layout):
    report = patch_report(patch_model(load(layout)))
    assert sum("layout that we do not know" in entry.reason for entry in report.skipped) == 2


@pytest.mark.usefixtures("replay_on_cpu")
def test_a_replay_follows_new_bytes(load, device):
    model = patch_model(load(Hopper))
    inputs, tokens = prompts(model), torch.randint(10, 90, (2, 21), device=device)
    before = forced(model, tokens, **inputs)
    storage = model.model.layers[1].mlp.experts.down_proj.storage
    storage.data = storage.data.mT.flip(0).mT
    after = forced(model, tokens, **inputs)
    assert patch_report(model).replayed and not torch.equal(before, after)
    assert_as_accurate(after, *[forced(patch_model(model, cuda_graphs=False), tokens, **inputs)] * 2, torch.bfloat16)


@pytest.mark.parametrize("change", ["blocks", "kernels", "parallel"])
def test_other_fp8_experts_stay_stock(load, change):
    model = patch_model(load("fp8"))
    module = block_of(model)
    if change == "blocks":
        module.down_proj_scale_inv.data = module.down_proj_scale_inv.data[:, :1].clone()
    elif change == "kernels":
        module.config._experts_implementation_internal = "deepgemm"
    else:
        vars(module)["_is_expert_parallel"] = True
    assert any(entry.name.endswith("0.mlp.experts") for entry in patch_report(model).skipped)


def test_compressed_tensors_experts_arrive_dequantised(tmp_path):
    """So they are plain experts to us. A release that left them packed would need a description."""
    pytest.importorskip("compressed_tensors")

    def in_int4(name, weight):
        packed = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8).view(torch.int32)
        scales = torch.rand(len(weight), weight.shape[1] // 32).bfloat16() / 100
        return {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    config["config_groups"] = {"experts": {"targets": ["re:.*experts.*"], "weights": weights}}
    checkpoint(tmp_path, tiny("qwen3_moe", dtype=torch.bfloat16, moe_intermediate_size=64), config, in_int4)
    model = patch_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))
    assert model.model.layers[0].mlp.experts.down_proj.dtype is torch.bfloat16
    assert sum("FastExperts" in entry.reason for entry in patch_report(model).patched) == 2


def test_fp8_experts_keep_a_clamp(load, device):
    model = load("fp8")
    block_of(model).limit = 0.01
    stock = copy.deepcopy(model)
    packed_experts.run_dequantized(stock)
    x, weights = (torch.randn(70, size, device=device).bfloat16() for size in (model.config.hidden_size, 2))
    call = x, torch.randint(4, (70, 2), device=device), weights
    with torch.no_grad():
        exact = block_of(stock)(x.double(), *call[1:])
        assert_as_accurate(block_of(patch_model(model))(*call), block_of(stock)(*call), exact)

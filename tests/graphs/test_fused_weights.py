"""Quantised weights and adapters in a recorded step: each is read in place, by the launches of a plain model."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from decode_steps import fused
from quantised import eight_bit, four_bit
from torch import nn

from calls import forced, prompts
from fastpatch import patch_model, patch_report
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.row_adapters import Adaptation
from support import assert_as_accurate, tiny

BF16 = torch.bfloat16


@pytest.fixture
def launches(monkeypatch):
    """Each launch's layers: the class of each weight, and a plus if it has an adapter."""
    seen, run = [], matvec.Matvec.run

    def note(launch):
        if launch.layers:
            seen.append(
                [type(x.weight).__name__.replace("Parameter", "Tensor") + "+" * bool(x.adapter) for x in launch.layers]
            )
        run(launch)

    monkeypatch.setattr(matvec.Matvec, "run", note)
    return seen


def adapted(model, names=("default",), dtype=None, **options):
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    generator = torch.Generator().manual_seed(0)
    for name, x in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            x.data = (0.2 * torch.randn(x.shape, generator=generator)).to(BF16).to(x.device, dtype or x.dtype)
    return model.eval()


def build(device, model_type="llama", quantize=None, adapter=None):
    """A patched model, the same in stock, and in fp32 with dequantised weights."""
    ours, stock = (tiny(model_type, device, BF16) for _ in range(2))
    exact = copy.deepcopy(stock).float()
    for model in (ours, stock) if quantize else ():
        quantize(model, exact)
    if adapter is not None:
        ours, stock, exact = adapted(ours, **adapter), adapted(stock, **adapter), adapted(exact, **adapter).float()
    return patch_model(ours), stock, exact


def assert_as_accurate_steps(*models, rows=2):
    inputs = {name: x[:1].repeat(rows, 1) for name, x in prompts(models[2]).items()}
    inputs["input_ids"] = torch.randint_like(inputs["input_ids"], 10, 90)
    tokens = torch.randint(10, 90, (rows, 22), device=models[2].device)
    assert_as_accurate(*(forced(model, tokens, **inputs)[1:] for model in models), BF16)
    assert patch_report(models[0]).replayed, patch_report(models[0]).replay_reason


def a_layer_of(kind):
    return [[kind] * count for count in (3, 1, 2, 1)]


FORMATS = {
    "nf4": ("Packed", four_bit),
    "fp4": ("Packed", lambda *models: four_bit(*models, "fp4", nested=False, quant_storage=BF16)),
    "nf4 in fp32": ("Packed", lambda *models: four_bit(*models, compute_dtype=torch.float32)),
    "fp8": ("Packed", lambda *models: eight_bit(*models, "Float8WeightOnlyConfig")),
    "int8": ("Packed", lambda *models: eight_bit(*models, "Int8WeightOnlyConfig")),
    "plain": ("Tensor", None),
}


@pytest.mark.parametrize(
    ("model_type", "name", "adapter", "rows"),
    [
        ("qwen2", "nf4", None, 1),
        ("llama", "fp4", None, 16),
        ("qwen2", "nf4", None, 20),
        ("qwen2", "fp8", None, 1),
        ("qwen2", "int8", None, 17),
        ("llama", "plain", {}, 1),
        ("qwen2", "plain", {"dtype": BF16}, 2),
        ("qwen2", "nf4", {}, 2),
        ("llama", "nf4 in fp32", {"use_rslora": True}, 1),
    ],
)
def test_a_step_has_the_launches_of_a_plain_model(device, model_type, name, adapter, rows, launches):
    kind, quantize = FORMATS[name]
    assert_as_accurate_steps(*build(device, model_type, quantize, adapter), rows=rows)
    assert launches[:8] == 2 * a_layer_of(kind + "+" * (adapter is not None))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("name", "rows", "autocast"), [("plain", 17, True), ("plain", 9, False), ("nf4", 17, False)])
def test_adapters_on_many_rows_share_their_launches(device, monkeypatch, name, rows, autocast, launches):
    seen, run = [], Adaptation.run
    monkeypatch.setattr(Adaptation, "run", lambda x: seen.append((len(x.layers), x.has_epilogue)) or run(x))
    ours, stock, exact = build(device, quantize=FORMATS[name][1], adapter={})
    for model in ours, stock:
        model.generate = torch.autocast(device, BF16, enabled=autocast)(model.generate)
    assert_as_accurate_steps(ours, stock, exact, rows=rows)
    assert seen[:8] == 2 * [(3, False), (1, True), (2, True), (1, True)]
    if name == "plain" and (device == "cpu" or has_wgmma(0)):
        assert all(layers == ["Tensor"] for layers in launches) and len(launches) < len(seen) / 4  # only the head


def test_an_adapter_on_conv1d(device, launches):
    assert_as_accurate_steps(*build(device, "gpt2", adapter={}))
    assert all(layer == "Tensor+" for layers in launches[:8] for layer in layers)


def test_an_adapter_under_autocast(device, launches):
    ours, stock, exact = build(device, adapter={})
    for model in ours, stock:
        model.generate = torch.autocast(device, BF16)(model.generate)
    assert_as_accurate_steps(ours, stock, exact)
    assert launches[:4] == a_layer_of("Tensor+")


@pytest.mark.parametrize(
    ("quantize", "adapter", "rows"),
    [
        (None, {"use_dora": True}, 2),
        (None, {"lora_bias": True}, 2),
        (lambda *models: eight_bit(*models, "Int8WeightOnlyConfig", granularity=("PerGroup", 32)), None, 2),
    ],
    ids=["DoRA", "an adapter's bias", "scales by group"],
)
def test_what_the_op_cannot_take_stays_right(device, quantize, adapter, rows, launches):
    assert_as_accurate_steps(*build(device, "qwen2", quantize, adapter), rows=rows)
    assert {layer for layers in launches for layer in layers} <= {"Tensor"}


def test_the_first_step_of_a_process_with_four_bit_weights_is_kept(device):
    ours = build(device, quantize=four_bit)[0]
    vars(torch.ops.bitsandbytes.gemm_4bit.default).pop("_namespace", None)  # which torch fills in at its first use
    ours.generate(**prompts(ours), max_new_tokens=3, min_new_tokens=3)
    assert len(ours.generate.graphs.states) == 1 and patch_report(ours).replay_reason == "2 steps were replayed"


def test_switching_adapters(device, launches):
    models = build(device, adapter={"names": ("one", "two")})
    changes = [
        (lambda model: model.set_adapter("two"), "Tensor+"),
        (lambda model: model.base_model.disable_adapter_layers(), "Tensor"),
        (lambda model: (model.base_model.enable_adapter_layers(), model.set_adapter("one")), "Tensor+"),
        (lambda model: [x.set_scale("one", 3) for x in model.modules() if hasattr(x, "set_scale")], "Tensor+"),
        (lambda model: model.base_model.set_adapter(["one", "two"]), None),
        (lambda model: model.merge_adapter(), "Tensor"),
    ]
    for change, kind in changes:
        launches.clear()
        for model in models:
            change(model)
        assert_as_accurate_steps(*models)
        assert launches[:4] == a_layer_of(kind) or not kind


@pytest.mark.parametrize("name", ["nf4", "fp8"])
def test_scales_that_are_replaced_or_changed_in_place(device, name):
    ours, stock, exact = build(device, quantize=FORMATS[name][1])
    assert_as_accurate_steps(ours, stock, exact)
    for change in (lambda x: -x, torch.Tensor.neg_):
        exact.model.layers[0].mlp.down_proj.weight.data.neg_()
        for model in ours, stock:
            weight = model.model.layers[0].mlp.down_proj.weight
            if name == "fp8":
                weight.scale = change(weight.scale)
            else:
                state = weight.quant_state
                state.offset, state.state2.absmax = change(state.offset), change(state.state2.absmax)
        assert_as_accurate_steps(ours, stock, exact)


LOW_RANK = [["Tensor"], ["Tensor"]]  # its two products, by themselves


def low_rank(x, w):
    return F.linear(F.linear(x.float(), w.down), w.up)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x, w) * 0.5).half()], [["Tensor+"]]),
        (lambda x, w: [((y := F.linear(x, w.base)) + (z := low_rank(x, w))).half(), y, z], [*LOW_RANK, ["Tensor+"]]),
        (lambda x, w: [F.linear(x, w.base) + low_rank(x, w)], [["Tensor"], *LOW_RANK]),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x.flip(0), w)).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x * 2, w)).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x.long(), w)).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x, w) * w.scales).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x, w)[:1]).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + low_rank(x, w).view(32, 2).T).half()], None),
        (lambda x, w: [(F.linear(x, w.base) - low_rank(x, w)).half()], None),
        (lambda x, w: [(F.linear(x, w.base) * 2 + low_rank(x, w)).half()], None),
        (lambda x, w: [(F.linear(x, w.base) + F.linear(F.linear(x.float(), w.down).tanh(), w.up)).half()], None),
        (lambda x, w: [(y := F.linear(x, w.base)) + w.bias, y], [["Tensor"]]),
        (lambda x, w: [(y := F.linear(x, w.base)).float(), y + w.bias], [["Tensor"]]),
        (lambda x, w: [(y := F.linear(x, w.base)).float(), y.add_(w.bias)], [["Tensor"]]),
        (lambda x, w: [F.linear(x, w.base) * 2 + w.bias], [["Tensor"]]),
        (lambda x, w: [F.linear(x, (w.data.float() * w.scales[:, None]).half())], [["Packed"]]),
        (lambda x, w: [x @ w.data.T.half() * w.scales[0]], [["Packed"]]),
        (lambda x, w: [F.linear(x, (w.data.float() * w.scales).half())], []),
        (lambda x, w: [x @ (w.data.T.float() * w.scales[:, None]).half()], []),
        (lambda x, w: [x @ (w.data.float() * w.scales[:, None]).half()], []),
        (lambda x, w: [x @ w.data.T.half() * w.scales[:2, None].half(), x @ w.data.T.half() * 0.01], []),
        (lambda x, w: [F.linear(x, (w.data.float() * (w.scales * 2)[:, None]).half())], []),
    ],
)
@torch.no_grad()
def test_look_alikes(device, step, expected, launches):
    w, x = nn.Module(), torch.randn(2, 32).to(device, torch.half)
    tensors = {"base": torch.randn(32, 32).half() / 6, "bias": torch.randn(32).half(), "scales": torch.rand(32) / 200}
    tensors |= {
        "down": torch.randn(8, 32) / 6,
        "up": torch.randn(32, 8) / 3,
        "data": torch.randint(-99, 99, (32, 32)).char(),
    }
    for name, tensor in tensors.items():
        w.register_buffer(name, tensor.to(device))
    with fused(device, w.buffers()):
        results = step(x, w)
    torch.testing.assert_close(results, step(x, w), atol=6e-3, rtol=4e-3)
    assert launches == expected if expected is not None else all("Tensor+" not in x for x in launches)

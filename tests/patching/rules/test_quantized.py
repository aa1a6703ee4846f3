"""Quantised checkpoints, as from_pretrained leaves them. They are judged against their dequantised weights."""

import copy
import functools
import io
import weakref

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from checkpoints import BF16, CONFIGS, SCHEMES, checkpoint, dequantized, load, write_compressed
from paging import steps  # noqa: F401 (a fixture)
from transformers.integrations.finegrained_fp8 import FP8Linear

import half_products
from calls import forced, prompts
from fastpatch import patch_model, patch_report, unpatch_model, verify
from fastpatch.compat.formats import FORMATS, name_of
from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.packed_linear import packed_linear
from fastpatch.ops.linear.weights import Packed
from fastpatch.patching.padding import context
from pass_cases import TRAINING_WARM_UP, counts, packed_calls, ragged
from steps import step
from support import assert_as_accurate, assert_rounded, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
ONE_OF_EACH = ["int4 with zero points", "FP8Linear", "LLM.int8"]
LAYERS = 14


def formats(names, on_cpu):
    """All of them run on a GPU. One is enough for the logic that the CPU can test."""
    cases = [("cpu", on_cpu), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in names)]
    return pytest.mark.parametrize(("device", "name"), cases)


def models(name, device="cpu", model_type="qwen2"):
    """The patched model, and plain ones with its weights in bf16 and in fp32."""
    exact = dequantized(name, device, model_type)
    return patch_model(load(checkpoint(name, model_type), device)), copy.deepcopy(exact).to(BF16), exact


def on_our_op(model):
    return [entry.name for entry in patch_report(model).patched if "FastQuantizedLinear" in entry.reason]


def layouts(model):
    return {name: (x.dtype, x.shape) for name, x in model.state_dict().items()}


def saved_bytes(model, folder):
    model.save_pretrained(folder, save_original_format=False)  # Stock cannot revert what it did to load LLM.int8.
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def step_weights(monkeypatch):
    """For each launch of linear layers in a decode step, how many of them are packed."""
    seen, run = [], matvec.Matvec.run

    def note(launch):
        if count := sum(isinstance(layer.weight, Packed) for layer in launch.layers):
            seen.append(count)
        run(launch)

    monkeypatch.setattr(matvec.Matvec, "run", note)
    return seen


@pytest.mark.parametrize("name", [*SCHEMES, *CONFIGS])
def test_a_description_gives_the_weight_that_its_library_makes(name):
    model, exact = load(checkpoint(name)), dequantized(name)
    for path in "layers.0.self_attn.k_proj", "layers.1.mlp.down_proj":
        layer, expected = model.model.get_submodule(path), exact.model.get_submodule(path).weight
        known = FORMATS[name_of(layer)]
        for found in known.weight_of(layer).dequantize(), known.dequantize(layer):
            torch.testing.assert_close(found, expected.float(), atol=0, rtol=1e-6)
        assert not known.weight_of(layer).problem()


@formats([*SCHEMES, *CONFIGS], on_cpu="LLM.int8")
def test_a_prompt_runs_as_programs_on_the_packed_weights(device, name):
    ours, plain, exact = models(name, device)
    assert_as_accurate(*(logits(model, padded=True) for model in (ours, plain, exact)))
    report = patch_report(ours)
    assert len(on_our_op(ours)) == LAYERS and not report.skipped and not report.left_stock
    assert report.programs.served == report.programs.calls == 2
    assert layouts(ours) == layouts(load(checkpoint(name)))


@formats([*ONE_OF_EACH, "int8", "mxfp4"], on_cpu="FP8Linear")
def test_steps_are_replayed_with_the_launches_of_a_plain_model(device, name, step_weights):
    ours, *others = models(name, device)
    inputs = {key: x[:1] for key, x in prompts(ours).items()}
    tokens = torch.randint(10, 90, (1, inputs["input_ids"].shape[1] + (5 if device == "cpu" else 17)), device=device)
    assert_as_accurate(*(forced(model, tokens, **inputs)[1:] for model in (ours, *others)), BF16)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason
    assert step_weights[:8] == [3, 1, 2, 1] * 2, patch_report(ours).replay_reason


def test_a_ragged_batch_skips_its_padding_and_runs_on_pages(device, steps, monkeypatch):  # noqa: F811
    monkeypatch.setattr(context, "LEAST_WORK", 1)
    ours, *others = models("int4", device)
    inputs = ragged(device, side="left")
    tokens = ours.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    assert packed_calls(ours) == 2 and steps.rows[-1] == 4
    assert_as_accurate(
        steps.logits[-1][:4].flatten(1).float(), *(forced(x, tokens, **inputs)[-1] for x in others), BF16
    )


@pytest.mark.gpu
def test_training_steps_are_replayed_and_leave_the_packed_weights_alone():
    """As it is loaded, the model wants gradients for its FP8 values and their scales too."""
    ours, *others = (model.train() for model in models("fp8 dynamic", "cuda"))
    for _ in range(TRAINING_WARM_UP + 1):
        found = step(ours, use_cache=False)[1]
    assert counts(ours, "training").replayed and not any("proj.weight" in name for name in found)
    results = found, *(step(model)[1] for model in others)
    assert_as_accurate(*(torch.cat([grads[name].flatten() for name in found]) for grads in results))


def test_a_model_that_has_unpacked_itself_stays_right():
    model = load(checkpoint("int4"), dtype=torch.float32)
    run = functools.partial(forced, model, torch.randint(10, 90, (2, 20)), **prompts(model))
    expected = run()
    patch_model(model)
    torch.testing.assert_close(run(), expected, atol=1e-4, rtol=0)
    assert sum("has unpacked it" in entry.reason for entry in patch_report(model).left_stock) == LAYERS


def test_hooks_run_around_a_compressed_layer():
    """Transforms are such hooks, and accelerate's are on a model that is spread over several GPUs."""
    ours, stock = (load(checkpoint("int4"), dtype=torch.float32) for _ in range(2))
    for model in ours, stock:
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0].flip(-1))
        accelerate.hooks.add_hook_to_module(model.model.layers[1].mlp.up_proj, accelerate.hooks.AlignDevicesHook("cpu"))
    torch.testing.assert_close(logits(patch_model(ours)), expected := logits(stock), atol=1e-4, rtol=0)
    assert len(on_our_op(ours)) == LAYERS and torch.equal(logits(unpatch_model(ours)), expected)


@formats(ONE_OF_EACH, on_cpu="int4 with zero points")
def test_saving_copying_and_unpatching(device, name, tmp_path):
    model = load(checkpoint(name), device)
    stock_bytes, stock_state = saved_bytes(model, tmp_path / "stock"), [set(vars(x)) for x in model.modules()]
    expected = logits(patch_model(patch_model(model)))
    assert saved_bytes(model, tmp_path / "patched") == stock_bytes
    torch.save(model, pickled := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False):
        assert len(on_our_op(twin)) == LAYERS and torch.equal(logits(twin), expected)
    assert [set(vars(x)) for x in unpatch_model(model).modules()] == stock_state
    assert saved_bytes(model, tmp_path / "unpatched") == stock_bytes
    if name != "FP8Linear":  # whose kernel is on the hub
        assert torch.equal(logits(model), logits(load(checkpoint(name), device)))


@formats(ONE_OF_EACH, on_cpu="int4 with zero points")
def test_lora_trains_on_top(device, name):
    def gradients(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        trained = [x for x in model.train().parameters() if x.requires_grad]
        for x in trained:
            x.data = (0.1 * torch.randn(x.shape, generator=generator.manual_seed(x.numel()))).to(x)
        with half_products.through_fp32() if model.dtype is BF16 and not on_our_op(model) else torch.enable_grad():
            model(tokens, labels=tokens).loss.backward()
        return torch.cat([x.grad.flatten() for x in trained])

    tokens, generator = torch.randint(10, 90, (2, 12), device=device), torch.Generator()
    ours, *others = models(name, device)
    assert_as_accurate(*map(gradients, (ours, *others)), BF16)
    assert patch_report(ours).programs.served == 2


@formats(["FP8Linear", "LLM.int8", "int3"], on_cpu="int4 with zero points")
def test_verify_needs_no_network_and_leaves_the_model_alone(device, name, tmp_path):
    model = load(checkpoint(name), device)
    before, result = saved_bytes(model, tmp_path), verify(model, prompts(model))
    assert result.passed and result.decode_error is not None and result.patched_error < 0.03
    assert saved_bytes(model, tmp_path) == before and logits(patch_model(model)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("int3", {}, "do not read 3-bit int values"),
        ("groups of 16", {}, "do not read blocks of 1 x 16"),
        ("int8 with zero points", {}, "zero points only for int4"),
        ("w4a4", {}, "its inputs to fewer than 8 bits"),
        ("rounded outputs", {}, "rounds its outputs"),
        ("int4", {"exclude": "*.1.mlp.up_proj"}, "along with model.layers.1.mlp.up_proj, which stays stock"),
    ],
)
def test_what_we_do_not_read_stays_stock(name, options, reason):
    ours = patch_model(load(checkpoint(name)), **options)
    assert reason in next(entry.reason for entry in patch_report(ours).skipped if entry.name.endswith("q_proj"))
    assert not on_our_op(ours)
    if "exclude" in options:  # Its library then unpacks it, and wraps the modules that we have patched.
        exact = dequantized(name)
        assert_as_accurate(*map(logits, (ours, load(checkpoint(name)), exact)))
        assert "weight_packed" not in ours.model.layers[0].mlp.up_proj._parameters


def test_an_order_of_activations_stays_stock():
    """compressed-tensors has dropped it, but its older releases load it."""
    model = load(checkpoint("int4"))
    layer = model.model.layers[0].mlp.up_proj
    layer.weight_g_idx = torch.nn.Parameter(torch.randperm(128).int() // 64, requires_grad=False)
    assert any("weight_g_idx" in entry.reason for entry in patch_report(patch_model(model)).skipped)
    assert not on_our_op(model)


def test_a_rounded_cache_stays_rounded(tmp_path):
    scheme = {"num_bits": 4, "strategy": "tensor"}
    folder = write_compressed(tmp_path, tiny("llama", dtype=BF16), SCHEMES["int4"], kv_cache_scheme=scheme)
    ours, stock = patch_model(load(folder, dtype=torch.float32)), load(folder, dtype=torch.float32)
    inputs, tokens = prompts(ours), torch.randint(10, 90, (2, 24))
    torch.testing.assert_close(forced(ours, tokens, **inputs), forced(stock, tokens, **inputs), atol=1e-3, rtol=0)
    assert len(on_our_op(ours)) == LAYERS


def test_code_that_reads_a_packed_weight_gets_its_values_and_cannot_change_them():
    ours, plain, _ = models("fp8 dynamic")
    weight, expected = (model.model.layers[0].mlp.up_proj.weight for model in (ours, plain))
    assert (weight.dtype, weight.shape) == (BF16, expected.shape) and torch.equal(weight.float(), expected.float())
    with pytest.raises(RuntimeError, match="this weight is packed"):
        peft.get_peft_model(copy.deepcopy(ours), peft.LoraConfig(target_modules=["up_proj"])).merge_and_unload()
    with pytest.raises(RuntimeError, match="this weight is packed"):
        ours.model.layers[0].mlp.up_proj.weight = expected


@pytest.mark.gpu
def test_t5_reads_the_dtype_of_a_packed_weight():
    ours, *others = models("fp8 dynamic", "cuda", "t5")
    assert_as_accurate(*map(logits, (ours, *others)))
    assert on_our_op(ours)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: unpatch_model(model.model.layers[0]),
        lambda model: model.hf_quantizer.compressor.decompress_model(model),
        lambda model: torch.nn.Module.to(model, torch.float32).to(BF16),
        lambda model: patch_model(unpatch_model(model).model),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"])).unload(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    ],
    ids=["unpatching a part", "unpacking", "a cast", "patching a part", "an adapter", "new weights"],
)
def test_compressed_layers_stay_right_after(change):
    ours, *others = models("fp8 in blocks")
    change(ours)
    assert_as_accurate(*map(logits, (ours, *others)))
    assert_as_accurate(*map(logits, (unpatch_model(ours), *others)))


def test_offloading_a_patched_model_moves_its_packed_values():
    ours, *others = models("fp8 in blocks")
    accelerate.cpu_offload(ours.model.layers[1], "cpu")
    assert_as_accurate(*map(logits, (ours, *others)))


def test_a_program_sees_each_change_to_a_packed_layer_and_keeps_no_weight_alive():
    ours = patch_model(load(checkpoint("LLM.int8")), cuda_graphs=False)
    layer = ours.model.layers[1].mlp.down_proj
    logits(ours)
    scales, layer.weight.SCB = weakref.ref(layer.weight.SCB), layer.weight.SCB.clone()
    assert scales() is None
    changes = [
        lambda: setattr(layer.weight, "SCB", 2 * layer.weight.SCB),
        lambda: setattr(layer.weight, "data", layer.weight.data.flip(0)),
        lambda: setattr(layer, "bias", torch.nn.Parameter(torch.ones(128, dtype=BF16))),
    ]
    for change in changes:
        before = [logits(ours) for _ in range(2)][-1]
        change()
        assert torch.equal(logits(ours), logits(copy.deepcopy(ours))) and not torch.equal(logits(ours), before)
    assert not patch_report(ours).programs.refused


@formats(["int4", "LLM.int8"], on_cpu="LLM.int8")
def test_new_scales_reach_programs_and_replayed_steps(device, name):
    ours, twin = (patch_model(load(checkpoint(name), device)) for _ in range(2))
    run = functools.partial(forced, tokens=torch.randint(10, 90, (2, 19), device=device), **prompts(ours))
    before = run(ours)
    for model in ours, twin:
        layer = model.model.layers[1].mlp.down_proj
        if name == "int4":
            layer.weight_scale = torch.nn.Parameter(2 * layer.weight_scale)
        else:
            layer.weight.SCB = 2 * layer.weight.SCB
    assert torch.equal(after := run(ours), run(twin)) and not torch.equal(after[-1], before[-1])


def test_int8_outliers_after_stock_has_run(device):
    model, exact = load(checkpoint("LLM.int8"), device), dequantized("LLM.int8", device)
    layer, plain = (x.model.layers[0].self_attn.q_proj for x in (model, exact))
    x = torch.randn(40, 128, device=device, dtype=BF16)
    x[:, 5] *= 50
    stock = layer(x)
    ours = patch_model(layer)(x)
    assert on_our_op(layer) and not torch.equal(ours, stock)
    assert_rounded(ours, plain(x.float()))


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_fp8_with_one_scale_or_with_blocks_that_are_cut_short(device, block):
    layer = FP8Linear(160, 200, block, has_bias=True).to(device)
    layer.weight.data = torch.randn(200, 160, device=device).to(torch.float8_e4m3fn)
    scales = layer.weight_scale_inv.data.uniform_(0.1, 2)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :160] if block else scales
    weight, bias = layer.weight.double() * spread, layer.bias.data.normal_()
    x, grad = torch.randn(30, 160, device=device, dtype=BF16, requires_grad=True), torch.randn(30, 200).to(device, BF16)
    (result := patch_model(layer)(x)).backward(grad)
    assert_rounded(result, x.double() @ weight.T + bias)
    assert_rounded(x.grad, grad.double() @ weight)
    assert all(parameter.grad is None for parameter in layer.parameters())  # as in stock


@pytest.mark.parametrize("name", ["GPTQ", "AWQ"])
def test_a_transposed_layout_is_reordered_and_comes_back(device, name):
    """test_gptq_awq.py has the real layers, and needs gptqmodel."""

    def words(values, order):
        return sum(values[:, index::8] << 4 * place for place, index in enumerate(order)).int().to(device)

    values, zeros, scales = torch.randint(16, (128, 72)), torch.randint(16, (2, 72)), torch.rand(2, 72).to(device, BF16)
    order, known, layer = range(8) if name == "GPTQ" else (0, 2, 4, 6, 1, 3, 5, 7), FORMATS[name], torch.nn.Module()
    packed = words(values.T, order).T.contiguous() if name == "GPTQ" else words(values, order)
    layer._buffers.update(stock := {"qweight": packed, "qzeros": words(zeros, order), "scales": scales})
    vars(layer).update(in_features=128, out_features=72, group_size=64, bits=4, pack_dtype=torch.int32, adapter=None)
    known.adopt(layer)
    weight = (values - zeros.repeat_interleave(64, 0)).to(device) * scales.double().repeat_interleave(64, 0)
    for x in torch.randn(1, 128).to(scales), torch.randn(40, 128).to(scales):
        assert_rounded(packed_linear(x, known.weight_of(layer)), x.double() @ weight)
    assert not known.weight_of(layer).problem()
    known.release(layer)
    assert all(x.is_contiguous() and torch.equal(x, stock[key]) for key, x in layer.named_buffers())


@formats(["int4", "FP8Linear"], on_cpu="int4")
def test_autocast_and_torch_compile(device, name):
    ours, _, exact = models(name, device)
    layer, plain = (model.model.layers[0].self_attn.q_proj for model in (ours, exact))
    x = torch.randn(40, 128, device=device)
    with torch.autocast(device, BF16):
        result = layer(x)
    assert result.dtype is (BF16 if name == "int4" else torch.float32)  # as in stock
    assert_rounded(result, plain(x), BF16)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x.to(BF16)), layer(x.to(BF16)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4 with zero points", "FP8Linear"])
def test_a_patched_model_moves_to_the_gpu(name):
    moved, loaded = patch_model(load(checkpoint(name))).to("cuda"), patch_model(load(checkpoint(name), "cuda"))
    assert torch.equal(logits(moved), logits(loaded))


@pytest.mark.gpu
def test_compressed_fp8_for_optimized_inference():
    config = transformers.CompressedTensorsConfig(use_optimized_inference=True)
    ours = load(checkpoint("fp8 dynamic"), "cuda", quantization_config=config)
    exact = dequantized("fp8 dynamic", "cuda")
    assert_as_accurate(*map(logits, (patch_model(ours), copy.deepcopy(exact).to(BF16), exact)))
    assert len(on_our_op(ours)) == LAYERS

"""Models as libraries leave them: autocast, training mode, accelerate's hooks, quantised, flash attention."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from calls import assert_same, forced, generate, kernels_of_a_step, pair, prompts
from fastpatch import patch_model, patch_report
from support import assert_as_accurate, error, tiny
from tape import as_torchs


def assert_as_accurate_steps(ours, stock, exact):
    inputs, tokens = prompts(exact), torch.randint(10, 90, (2, 30), device=exact.device)
    with torch.autocast(exact.device.type, enabled=False):
        expected = forced(exact, tokens, **inputs)
    assert_as_accurate(forced(ours, tokens, **inputs), forced(stock, tokens, **inputs), expected, torch.bfloat16)
    assert patch_report(ours).replayed, patch_report(ours).replay_reason


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_with_weights_that_change_in_place(device, model_type, dtype):
    ours, stock = pair(device, model_type, dtype)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            assert_as_accurate_steps(ours, stock, copy.deepcopy(stock).float())
        for model in ours, stock:
            model.lm_head.weight.data.neg_()
    assert_as_accurate_steps(ours, stock, copy.deepcopy(stock).float())


@pytest.mark.parametrize("patch_first", [False, True])
def test_after_accelerate_has_wrapped_forward_for_mixed_precision(device, patch_first):
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        prepare = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare_model
        ours, stock, exact = (tiny("llama", device) for _ in range(3))
        ours = prepare(patch_model(ours, fused_loss=True)) if patch_first else patch_model(prepare(ours))
        prepare(stock)
        for _ in range(2):
            assert_as_accurate_steps(ours, stock, exact)
            for model in ours, stock, exact:
                model.lm_head.weight.data.neg_()
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("patch_first", [False, True])
def test_rollouts_inside_trls_and_accelerates_wrappers_keep_one_graph_of_equal_layers(device, patch_first, request):
    from trl.trainer.utils import add_fused_lm_head

    accelerate.state.AcceleratorState._reset_state(True)
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    model = tiny("llama", device, torch.bfloat16).train()
    add_fused_lm_head(patch_model(model) if patch_first else model)
    model = model if patch_first else patch_model(model)
    accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare_model(model)
    for _ in range(2):
        model.gradient_checkpointing_enable(), model.gradient_checkpointing_disable()
        model.generate(**prompts(model), max_new_tokens=3, min_new_tokens=3)
        assert patch_report(model).replayed
    (state,) = model.generate.graphs.states
    (step,) = state.slots[0].entry.steps.values()
    assert all("repeat" in launches for launches in step.precedent.launches)


def test_with_accelerates_hooks_on_one_device_but_not_with_offload(device):
    ours, stock = pair(device)
    accelerate.dispatch_model(ours, {"model": device, "lm_head": device}, main_device=device, force_hooks=True)
    assert hasattr(ours.lm_head, "_hf_hook")
    assert_same(ours, stock)
    ours = patch_model(tiny("llama", device))
    accelerate.cpu_offload(ours.model.layers[1], torch.device(device))
    assert_same(ours, stock, replayed=False)
    assert "offloaded" in patch_report(ours).replay_reason


@pytest.mark.parametrize(("dropout", "replays"), [(0.0, True), (0.1, False)])
def test_rollouts_in_training_mode_while_an_adapter_trains(device, dropout, replays):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    ours, stock = map(adapted, pair(device))
    for _ in range(2):
        assert_same(ours, stock, replayed=replays, do_sample=True)
        for model in ours, stock:
            for parameter in model.eval().train().parameters():
                parameter.data.mul_(0.8 if parameter.requires_grad else 1)
    assert patch_report(ours).replay_reason.startswith("9 steps" if replays else "LoRA's dropout is on")


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_flash_attention_that_reads_on_the_host_is_recorded_through_sdpa(device, model_type, monkeypatch):
    @as_torchs
    def unpadding(module, q, k, v, mask, **options):
        assert mask is None or len(mask.nonzero())
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", unpadding)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "flash_attention_2", sdpa_mask)
    ours, stock = pair(device, model_type)
    ours.config._attn_implementation_internal = "flash_attention_2"
    assert_same(ours, stock)
    assert ours.config._attn_implementation == "flash_attention_2"


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gpt2", "bart", "qwen3_next", "opt"])
def test_any_sdpa_runs_on_the_decode_kernel(model_type):
    ours = pair("cuda", model_type, torch.bfloat16)[0]
    generate(ours)
    assert "decode_attention" in kernels_of_a_step(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nf4", "torchao fp8", "torchao int8"])
@pytest.mark.parametrize("rows", [1, 2])
def test_quantised_layers_are_captured_with_their_own_kernels(tmp_path, scheme, rows):
    def quantised():
        if scheme == "nf4":
            config = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
            return type(base).from_pretrained(
                tmp_path, quantization_config=config, device_map="cuda", use_kernels=False
            )
        torchao = pytest.importorskip("torchao.quantization")
        config = torchao.Float8WeightOnlyConfig() if "fp8" in scheme else torchao.Int8WeightOnlyConfig()
        torchao.quantize_(model := copy.deepcopy(base), config)
        return model

    (base := tiny("llama", "cuda", torch.bfloat16)).save_pretrained(tmp_path)
    ours, stock, tokens = patch_model(quantised()), quantised(), torch.randint(10, 90, (rows, 30), device="cuda")
    results = [forced(model, tokens, input_ids=tokens[:, :16]) for model in (ours, stock)]
    assert error(*results) < 0.03 and patch_report(ours).replayed, patch_report(ours).replay_reason


def test_the_hook_that_gradient_checkpointing_leaves_on_the_embeddings(device):
    ours, stock = pair(device)
    ours.enable_input_require_grads()
    assert_same(ours, stock)

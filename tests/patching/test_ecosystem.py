"""Patched models under adapters, quantisation, device maps, compilers, sentence-transformers and their own code."""

import copy

import peft
import pytest
import torch
import transformers

import tiny_models
from fastpatch import patch_model, patch_report
from steps import assert_same_step, batch
from support import logits, tiny, word_tokenizer

orders = pytest.mark.parametrize("patch_first", [False, True])
families = pytest.mark.parametrize("model_type", ["t5", "qwen3"])
ONE_LAYER = {"t5": {"num_layers": 1, "num_decoder_layers": 1}, "qwen3": {"num_hidden_layers": 1}}  # tracing is slow


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def assert_same_answers(ours, stock, inputs):
    with torch.no_grad():
        assert_close(*(model(**inputs).logits[:, 5:] for model in (ours, stock)))
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(model.generate(**prompt, max_new_tokens=5, do_sample=False) for model in (ours, stock)))
    assert {"rms_norm", "attention"} <= {entry.kind for entry in patch_report(ours).patched}


def wrapped_pair(wrap, stock, patch_first):
    model = copy.deepcopy(stock)
    return wrap(patch_model(model)) if patch_first else patch_model(wrap(model)), wrap(stock)


@orders
@families
def test_switching_disabling_and_merging_adapters(device, model_type, patch_first):
    def adapted(model):
        torch.manual_seed(0)
        task = "SEQ_2_SEQ_LM" if model_type == "t5" else "CAUSAL_LM"
        first, second = (peft.LoraConfig(task, target_modules="all-linear", init_lora_weights=False) for _ in range(2))
        model = peft.get_peft_model(model, first)
        model.add_adapter("second", second)
        return model.eval()

    inputs = tiny_models.inputs(base := tiny(model_type, device), padded=True)
    ours, stock = wrapped_pair(adapted, base, patch_first)
    assert_same_answers(ours, stock, inputs)
    first = logits(ours)
    ours.set_adapter("second")
    stock.set_adapter("second")
    assert_same_answers(ours, stock, inputs)
    assert not torch.allclose(logits(ours), first, atol=1e-2)
    with ours.disable_adapter():
        assert_same_answers(ours, tiny(model_type, device), inputs)
    assert_same_answers(ours.merge_and_unload(), stock, inputs)


@families
def test_a_device_map_with_layers_on_the_cpu_and_on_disk(device, tmp_path, model_type):
    stock = tiny(model_type, device)
    stock.save_pretrained(tmp_path)
    layers = "encoder.block" if model_type == "t5" else "model.layers"
    places = {name: device for name in stock.state_dict() if not name.startswith(layers)}
    places = {name.rpartition(".")[0]: place for name, place in places.items()}
    places |= {f"{layers}.0": "disk", f"{layers}.1": "cpu"}
    ours = type(stock).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload", use_kernels=False
    )
    assert any(parameter.is_meta for parameter in ours.parameters())
    assert_same_answers(patch_model(ours), stock, tiny_models.inputs(stock, padded=True))


@families
@pytest.mark.parametrize("with_lora", [False, True])
def test_four_bit_linears(device, tmp_path, model_type, with_lora):
    def quantised():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = type(base).from_pretrained(tmp_path, quantization_config=config, device_map=device, use_kernels=False)
        assert any(parameter.dtype is torch.uint8 for parameter in model.parameters())
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False  # which would round to bf16, on some CPUs only
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, lora).eval() if with_lora else model

    (base := tiny(model_type)).save_pretrained(tmp_path)
    ours, stock = patch_model(quantised()), quantised()
    if with_lora:
        assert_same_step(ours, stock)
    else:
        assert_same_answers(ours, stock, tiny_models.inputs(stock, padded=True))


@families
def test_compiled_training_with_dynamic_shapes(device, model_type):
    stock = tiny(model_type, device, **ONE_LAYER[model_type])
    torch.compiler.reset()
    ours = torch.compile(patch_model(copy.deepcopy(stock)), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, length, stance in [(3, 11, "default"), (5, 7, "fail_on_recompile")]:
        inputs = {name: x[:, :length].contiguous() for name, x in batch(stock, rows).items()}
        with torch.compiler.set_stance(stance):
            assert_same_step(ours, stock, **inputs, use_cache=False)


@pytest.mark.parametrize(("model_type", "strict"), [("t5", False), ("qwen3", True)])
def test_export_with_a_dynamic_length(device, model_type, strict):
    stock = tiny(model_type, device, **ONE_LAYER[model_type])
    inputs = tiny_models.inputs(stock, padded=True) | {"use_cache": False}
    shapes = {name: None if name == "use_cache" else {1: torch.export.Dim.DYNAMIC} for name in inputs}
    program = torch.export.export(patch_model(copy.deepcopy(stock)), (), inputs, dynamic_shapes=shapes, strict=strict)
    shorter = {name: x if name == "use_cache" else x[:, 2:] for name, x in inputs.items()}
    with torch.no_grad():
        assert_close(program.module()(**shorter).logits[:, 5:], stock(**shorter).logits[:, 5:])


TEXTS = ["w10 w20 w30 w40 w50 w60", "w70 w80"]


@pytest.mark.parametrize("model_type", ["t5", "qwen3", "bert"])
def test_sentence_transformers(device, tmp_path, model_type):
    from sentence_transformers import SentenceTransformer

    tiny(model_type).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    encoder = SentenceTransformer(str(tmp_path), device=device, local_files_only=True)
    expected = encoder.encode(TEXTS)
    assert patch_report(patch_model(encoder)).patched
    assert_close(encoder.encode(TEXTS), expected)


OWN_CODE = """
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.rand(64) + 0.5), 1e-5
    def forward(self, x):
        return (x.float() / (x.float().square().mean(-1, keepdim=True) + self.eps).sqrt()).type_as(x) * self.gain

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.w12, self.w3, self.swish = nn.Linear(64, 256), nn.Linear(128, 64), nn.SiLU()
    def forward(self, x):
        value, gate = self.w12(x).chunk(2, -1)
        return self.w3(value * self.swish(gate))

class OwnModel(PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.words, self.scale, self.mixer, self.out = nn.Embedding(256, 64), Scale(), Mixer(), nn.Linear(64, 256)
        self.post_init()
    def get_output_embeddings(self):
        return self.out
    def forward(self, input_ids, labels=None):
        x = self.words(input_ids)
        scores = self.out(x + self.mixer(self.scale(x)))
        if labels is None:
            return CausalLMOutput(logits=scores)
        loss = nn.CrossEntropyLoss()(scores[:, :-1].reshape(-1, 256), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=scores)
"""


def test_a_model_with_its_own_code(device, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = '{"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}'
    (tmp_path / "config.json").write_text(f'{{"model_type": "own", "auto_map": {classes}}}')
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    stock = transformers.AutoModel.from_config(config, trust_remote_code=True).to(device)
    ours, ids = patch_model(copy.deepcopy(stock), fused_loss=True), torch.randint(256, (2, 9), device=device)

    assert_close(ours(ids).logits, stock(ids).logits)
    for model in (ours, stock):
        model(ids, ids).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (ours, stock)))
    assert {entry.kind for entry in patch_report(ours).patched} == {"rms_norm", "mlp", "loss"}
